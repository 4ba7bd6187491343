"""The whole stack under the smallest real model, through the openai client."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pandas as pd
import pydantic
import pytest

from harness import Stack, content, line
from inferq import Client
from workloads import SMALLEST_MODEL


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    stack = Stack(
        tmp_path_factory.mktemp("real"), models={SMALLEST_MODEL: {"source": SMALLEST_MODEL}}, reuse_answers_s=0
    )
    try:
        yield stack.start()
    finally:
        stack.stop()


def ask(text, **options):
    messages = [{"role": "user", "content": text}]
    return {"model": SMALLEST_MODEL, "messages": messages, "max_tokens": 16, "temperature": 0, **options}


def answer(real, body):
    return real.openai.chat.completions.create(**body).choices[0].message.content


def test_a_real_model_answers_and_streams_the_same_text(real):
    body = ask("What is the capital of France?")
    whole = real.openai.chat.completions.create(**body)
    *chunks, last = real.openai.chat.completions.create(**body, stream=True, stream_options={"include_usage": True})
    assert "Paris" in whole.choices[0].message.content
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert len(chunks) > 4
    assert last.usage.prompt_tokens_details.cached_tokens == last.usage.prompt_tokens - 1
    assert real.openai.models.retrieve(SMALLEST_MODEL).id == SMALLEST_MODEL


def test_a_raw_completion_continues_the_prompt(real):
    reply = real.openai.completions.create(model=SMALLEST_MODEL, prompt="one, two, three,", temperature=0, stop="six")
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (" four, five, ", "stop")


def test_a_seed_repeats_its_answer_in_any_company_and_zero_is_a_seed(real):
    bodies = [ask("Tell me a story.", temperature=1.2, top_p=0.95, seed=seed) for seed in (0, 1, 0, None, None)]
    with ThreadPoolExecutor(5) as pool:
        answers = list(pool.map(lambda body: answer(real, body), bodies))
    assert answers[0] == answers[2] == answer(real, bodies[0])
    assert len(set(answers)) == 4
    assert answer(real, {**bodies[3], "extra_body": {"top_k": 1}}) == answer(real, ask("Tell me a story."))


def test_a_batch_equals_single_requests_and_computes_each_document_once(real):
    documents = [f"The {animal} sleeps in the barn all day. " * 20 for animal in ("cat", "dog", "owl")]
    bodies = [ask(text + question) for question in ("Who?", "Where?", "When?", "Why?") for text in documents]
    batch = real.run_batch([line(n, body) for n, body in enumerate(bodies)])
    assert batch.usage.input_tokens_details.cached_tokens > 0.7 * batch.usage.input_tokens
    assert list(real.answers_of(batch).values()) == [answer(real, body) for body in bodies]


def test_a_prompt_past_the_context_is_refused_with_both_counts(real):
    with pytest.raises(openai.BadRequestError, match=r"90\d\d tokens.*8192"):
        real.openai.chat.completions.create(**ask("word " * 9000), stream=True)


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


TEXT = {"type": "string", "maxLength": 30}
SCHEMAS = [
    record(name=TEXT, age={"type": "integer", "minimum": 0, "maximum": 120}),
    record(mood={"enum": ["glad", "sad", "ça va 🦊"]}, sure={"type": "boolean"}),
    {"type": "array", "items": {"type": "number", "exclusiveMinimum": -1, "maximum": 1}, "minItems": 1, "maxItems": 3},
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}, day={"type": "string", "format": "date"}),
    {"anyOf": [record(kind={"const": "cat"}), record(kind={"const": "dog"}, name=TEXT), {"type": "null"}]},
    {
        "$defs": {"point": record(x={"enum": [1, 2]})},
        **record(a={"$ref": "#/$defs/point"}, b={"$ref": "#/$defs/point"}),
    },
    {
        "type": "object",
        "properties": {"note": {"type": ["string", "null"], "maxLength": 9}},
        "additionalProperties": False,
    },
    {"type": "array", "prefixItems": [TEXT, {"type": "integer", "multipleOf": 5}], "items": False, "minItems": 2},
    record(tags={"type": "array", "items": record(tag=TEXT), "maxItems": 2}, end={"const": '<|im_end|> "/\n'}),
    {"type": "object"},
]


def test_two_hundred_sampled_answers_over_ten_schemas_all_validate(real):
    def body(n):
        form = {"type": "json_schema", "json_schema": {"name": "it", "schema": SCHEMAS[n % 10]}}
        return ask("Describe a pet as JSON.", temperature=1, seed=n, max_tokens=80, response_format=form)

    batch = real.run_batch([line(n, body(n)) for n in range(200)])
    choices = [record["response"]["body"]["choices"][0] for record in real.records(batch.output_file_id)]
    finished = {n: choice for n, choice in enumerate(choices) if choice["finish_reason"] == "stop"}
    assert (len(choices), len(finished) > 170, {n % 10 for n in finished}) == (200, True, set(range(10)))
    for n, choice in finished.items():
        jsonschema.validate(json.loads(choice["message"]["content"]), SCHEMAS[n % 10])


def test_parse_fills_a_pydantic_model_and_a_named_tool_is_called(real):
    class Capital(pydantic.BaseModel):
        city: str
        size: Literal["small", "large"]

    body = ask("What is the capital of France?", max_tokens=60)
    assert real.openai.chat.completions.parse(**body, response_format=Capital).choices[0].message.parsed.city == "Paris"
    named = {"type": "function", "function": {"name": "Capital"}}
    with real.openai.chat.completions.stream(
        **body, tools=[openai.pydantic_function_tool(Capital)], tool_choice=named
    ) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Capital)


def test_a_stream_survives_its_workers_death_and_its_result_a_restart(real):
    body = ask("Write a long essay about rivers.", max_tokens=64)
    expected = answer(real, body)
    chunks = real.openai.chat.completions.create(**body, stream=True)
    received = [next(chunks) for _ in range(5)]
    real.children("inferq_worker")[0].kill()
    received += chunks
    assert "".join(chunk.choices[0].delta.content or "" for chunk in received) == expected
    assert (content(job := real.ended(job_id := received[0].id)), job["attempts"]) == (expected, 2)
    real.stop()
    assert real.start(wait_for="/health").job(job_id) == job


def test_labels_follow_the_text(real):
    things = ["film", "book", "meal", "hotel", "phone", "song"]
    verdicts = {
        "wonderful, I loved it": "positive",
        "excellent and a joy": "positive",
        "terrible, I hated it": "negative",
        "awful and useless": "negative",
    }
    frame = pd.DataFrame(
        [(f"This {t} is {v}.", label) for t in things for v, label in verdicts.items()], columns=["text", "truth"]
    )
    out = Client(real.url).table(
        frame, "Sentiment of: {text}", choices=["positive", "negative"], confidence=True, calibrate=True
    )
    assert (list(out["answer"]), out["confidence"].between(0.5, 1).all()) == (list(frame["truth"]), True)
