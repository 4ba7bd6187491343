"""The whole stack under the starter model, through the openai client."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from harness import Stack, content, line
from inferq_shared.settings import STARTER_MODEL


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    stack = Stack(tmp_path_factory.mktemp("real"), models={})
    try:
        yield stack.start()
    finally:
        stack.stop()


def ask(text, **options):
    messages = [{"role": "user", "content": text}]
    return {"model": STARTER_MODEL, "messages": messages, "max_tokens": 16, "temperature": 0, **options}


def answer(real, body):
    return real.openai.chat.completions.create(**body).choices[0].message.content


def test_the_starter_model_answers_and_streams_the_same_text(real):
    body = ask("What is the capital of France?")
    whole = real.openai.chat.completions.create(**body)
    *chunks, last = real.openai.chat.completions.create(**body, stream=True, stream_options={"include_usage": True})
    assert "Paris" in whole.choices[0].message.content
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert len(chunks) > 4
    assert last.usage.prompt_tokens_details.cached_tokens == last.usage.prompt_tokens - 1
    assert real.openai.models.retrieve(STARTER_MODEL).id == STARTER_MODEL


def test_a_raw_completion_continues_the_prompt(real):
    reply = real.openai.completions.create(model=STARTER_MODEL, prompt="one, two, three,", temperature=0, stop="six")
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


def test_a_job_survives_its_workers_death_and_its_result_a_restart(real):
    body = ask("Write a long essay about rivers.", max_tokens=64)
    expected = answer(real, body)
    job_id = real.submit(body)
    real.wait_for_text(job_id)
    real.children("inferq_worker")[0].kill()
    assert (content(job := real.ended(job_id)), job["attempts"]) == (expected, 2)
    real.stop()
    assert real.start(wait_for="/health").job(job_id) == job
