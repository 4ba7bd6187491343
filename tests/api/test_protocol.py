"""Structured output, tools, reasoning, sampling fields and reuse: whole, streamed, as a job and as a batch line."""

import json
import math
import re

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, completion_create_params

from harness import SCRIPTED, Stack, content, line
from inferq_shared.protocol.text.requests import ChatRequest
from scripted import TEMPLATE, chat, script
from templates import LLAMA_CALL, MISTRAL_CALL, template_with_calls

WEATHER = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
WEATHER["additionalProperties"] = False
TOOLS = [{"type": "function", "function": f} for f in ({"name": "weather", "parameters": WEATHER}, {"name": "time"})]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>'
TEMPLATES = {
    "thinker": TEMPLATE.replace("<|answer|>", "<|answer|>{{ '<think>\\n\\n</think>' if enable_thinking is false }}"),
    "opener": TEMPLATE.replace("<|answer|>", "<|answer|>{{ '<think>\\n' if enable_thinking }}"),
    "llama": template_with_calls(LLAMA_CALL),
    "mistral": template_with_calls(MISTRAL_CALL),
}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    models = {name: {**SCRIPTED["scripted"], "chat_template": template} for name, template in TEMPLATES.items()}
    models["tuned"] = {**SCRIPTED["scripted"], "defaults": {"temperature": 0, "max_tokens": 4, "stop": ["."]}}
    stack = Stack(tmp_path_factory.mktemp("protocol"), {**SCRIPTED, **models})
    try:
        yield stack.start()
    finally:
        stack.stop()


def summary(choice):
    message = choice["message"]
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls") or ()]
    return message.get("reasoning_content") or "", message["content"] or "", calls, choice["finish_reason"]


def every_way(stack, body):
    """Each choice's reasoning, content, calls and finish reason, which must not depend on how it was asked for."""
    body = {"temperature": 0, "cache": False, **body}
    whole = stack.http.post("/v1/chat/completions", json=body).json()
    assert "error" not in whole, whole
    ChatCompletion.model_validate(whole)
    state = ChatCompletionStreamState()
    for chunk in stack.openai.chat.completions.create(model="", messages=[], stream=True, extra_body=body):
        state.handle_chunk(chunk)
    batched = stack.records(stack.run_batch([line(1, body)]).output_file_id)[0]["response"]["body"]
    others = [state.current_completion_snapshot.to_dict(), stack.run(body)["result"], batched]
    expected = [summary(choice) for choice in whole["choices"]]
    assert [[summary(choice) for choice in other["choices"]] for other in others] == [expected] * 3
    return expected


def schema(definition):
    return {"type": "json_schema", "json_schema": {"name": "it", "schema": definition, "strict": True}}


def test_every_field_of_the_openai_package_is_honoured_ignored_or_refused_by_name(stack):
    fields = set(completion_create_params.CompletionCreateParamsBase.__annotations__)
    refused = fields - set(ChatRequest.model_fields) - ChatRequest.ignored
    assert refused == {
        "audio",
        "modalities",
        "moderation",
        "verbosity",
        "web_search_options",
    }
    for name in refused:
        assert stack.http.post("/v1/chat/completions", json=chat(**{name: "x"})).json()["error"]["param"] == name


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"response_format": schema(WEATHER), "logit_bias": {"32": 100}}, r'\{"city": "(Oslo|Rome)"\}'),
        ({"response_format": schema({"type": "object"}), "logit_bias": {"125": 5}}, r"\{\}"),
        ({"response_format": {"type": "json_object"}, "logit_bias": {"125": 5}}, r"\{\}"),
        ({"guided_json": WEATHER}, r'\{"city": "(Oslo|Rome)"\}'),
        ({"structured_outputs": {"regex": r"é/\d{3}\n"}}, r"é/\d{3}\n"),
        ({"structured_outputs": {"choice": ['"yes"', "<think>"]}}, '"yes"|<think>'),
        ({"guided_choice": ["a|b"]}, r"a\|b"),
    ],
)
def test_a_constraint_holds_whatever_the_model_would_rather_say(stack, constraint, pattern):
    ((_, content, _, finish_reason),) = every_way(stack, chat("x" * 40, **constraint))
    assert (bool(re.fullmatch(pattern, content)), finish_reason) == (True, "stop")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"response_format": schema({"type": "string", "pattern": "(["})}, "response_format"),
        ({"response_format": schema({"type": "thing"})}, "response_format"),
        ({"guided_regex": "(?<=a"}, "guided_regex"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        (
            {
                "tools": [
                    {"type": "function", "function": {"name": "f", "parameters": {"$ref": "#/no"}, "strict": True}}
                ]
            },
            "tools.f.parameters",
        ),
    ],
)
def test_a_constraint_that_cannot_be_compiled_is_refused_at_submission(stack, fields, param):
    response = stack.http.post("/v1/jobs", json={"kind": "chat", "request": chat(**fields)})
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_reasoning_is_separate_whoever_opened_the_tag(stack):
    expected = [("hm", "7", [], "stop")]
    assert every_way(stack, chat("<think>hm</think>\n\n7")) == expected
    skipped = "." * len("<think>\n")
    assert every_way(stack, chat(skipped, "hm</th", "ink>7", model="opener:thinking")) == expected
    assert every_way(stack, chat(skipped, "hm</think>7", model="opener", reasoning_effort="low")) == expected
    switch = {"chat_template_kwargs": {"enable_thinking": True}}
    job = stack.run(chat(skipped, "hm</think>7", model="opener", **switch))
    assert job["result"]["usage"]["completion_tokens_details"]["reasoning_tokens"] == len("hm</think>")


def test_a_grammar_starts_after_the_reasoning(stack):
    answer, form = '{"city": "Rome"}', schema(WEATHER)
    body = chat("<think>not JSON</think>\n\n", answer, model="thinker", response_format=form)
    assert every_way(stack, body) == [("not JSON", answer, [], "stop")]
    body = chat("." * 8, "{no}</think>", answer, model="opener:thinking", response_format=form)
    assert every_way(stack, body) == [("{no}", answer, [], "stop")]
    body = chat("." * 17, "<think>", model="thinker", response_format=form, reasoning_effort="none")
    assert every_way(stack, body)[0][0] == ""


ROME = ("weather", '{"city": "Rome"}')


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (chat("Let me see.\n", CALL, "\n", CALL), ("", "Let me see.", [ROME] * 2, "tool_calls")),
        (chat(CALL, CALL, parallel_tool_calls=False), ("", "", [ROME], "tool_calls")),
        (chat("<think>hm</think>", CALL), ("hm", "", [ROME], "tool_calls")),
        (chat(CALL, max_tokens=50), ("", "", [("weather", '{"cit')], "length")),
        (chat("No need."), ("", "No need.", [], "stop")),
        (chat(CALL, tool_choice="none"), ("", CALL, [], "stop")),
        (chat('{"name": "weather", "parameters": {"city": "Rome"}}', model="llama"), ("", "", [ROME], "tool_calls")),
        (chat("[TOOL_CALLS]", 'weather[ARGS]{"city": "Rome"}', model="mistral"), ("", "", [ROME], "tool_calls")),
    ],
)
def test_tool_calls_are_parsed(stack, body, expected):
    assert every_way(stack, {**body, "tools": TOOLS}) == [expected]


@pytest.mark.parametrize("model", ["scripted", "llama", "mistral"])
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}], ids=str)
def test_a_required_call_is_held_to_its_schema(stack, model, choice):
    ((_, content, calls, finish_reason),) = every_way(stack, chat("No", model=model, tools=TOOLS, tool_choice=choice))
    assert (content, finish_reason) == ("", "tool_calls")
    assert calls in ([ROME], [("weather", '{"city": "Oslo"}')], [("time", "{}")] if choice == "required" else None)


def test_a_strict_tool_is_held_to_its_schema_only_if_the_model_calls_it(stack):
    tools = [{"type": "function", "function": {**TOOLS[0]["function"], "strict": True}}]
    assert every_way(stack, chat("No need.", tools=tools))[0][1:3] == ("No need.", [])
    assert every_way(stack, chat("So. ", CALL.replace("Rome", "Rxxx"), tools=tools))[0][1:3] == ("So.", [ROME])


def test_arguments_are_streamed_in_pieces_and_the_result_can_be_sent_back(stack):
    body = chat(CALL, tools=TOOLS)
    deltas = [chunk.choices[0].delta for chunk in stack.openai.chat.completions.create(**body, stream=True)]
    assert len([delta for delta in deltas if delta.tool_calls]) > 5
    first = stack.openai.chat.completions.create(**body)
    message = first.choices[0].message
    body["messages"] += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "sunny"}]
    assert stack.openai.chat.completions.create(**body).usage.prompt_tokens > first.usage.prompt_tokens + len(CALL)


def test_n_answers_differ_repeat_by_seed_and_pay_for_one_prompt(stack):
    body = chat({"random": 8}, n=6, temperature=1, seed=3)
    assert len({content for _, content, _, _ in every_way(stack, body)}) == 6
    usage = stack.run(body)["result"]["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len('user: [{"random": 8}]') + 2, 6 * 9)


def test_logprobs_cover_every_token_streamed_or_not(stack):
    body = chat("é", {"random": 1}, logprobs=True, top_logprobs=2, extra_body={"guided_regex": "é[a-z]"})
    entries = stack.openai.chat.completions.create(**body).choices[0].logprobs.content
    assert [entry.bytes for entry in entries[:2]] == [[0xC3], [0xA9]]
    assert [entry.logprob for entry in entries] == pytest.approx([0, 0, -math.log(26)], abs=1e-5)
    assert [(len(e.top_logprobs), e.top_logprobs[0].logprob) for e in entries] == [(2, e.logprob) for e in entries]
    choices = [chunk.choices[0] for chunk in stack.openai.chat.completions.create(**body, stream=True)]
    assert [e.logprob for c in choices if c.logprobs for e in c.logprobs.content] == [e.logprob for e in entries]


def test_raw_completions_take_several_prompts_keep_special_tokens_and_count_stops(stack):
    def complete(*prompts, **fields):
        prompts = [script(*items).replace("<", r"\u003c") + "<|answer|>" for items in prompts]
        return stack.openai.completions.create(model="scripted", prompt=prompts, extra_body=fields).choices

    assert [choice.text for choice in complete(["a"], ["b"], n=2)] == ["a", "a", "b", "b"]
    assert complete(["a", "<|turn|>", "b"])[0].text == "ab"
    assert complete(["a", "<|turn|>", "b"], skip_special_tokens=False)[0].text == "a<|turn|>b"
    assert complete(["1#2#3#4"], stop="#", stop_count=3)[0].text == "1#2#3"
    assert complete(["a"], ignore_eos=True, max_tokens=5)[0].finish_reason == "length"
    logprobs = complete(["ab"], logprobs=1)[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset, logprobs.top_logprobs) == (["a", "b"], [0, 1], [{"a": 0}, {"b": 0}])


def test_with_no_limit_an_answer_runs_to_the_end_of_the_context(stack):
    result = stack.run(chat("x" * 8000, ignore_eos=True))["result"]
    assert (result["usage"]["total_tokens"], result["choices"][0]["finish_reason"]) == (8192, "length")


def test_a_bias_for_a_token_that_does_not_exist_is_refused(stack):
    with pytest.raises(openai.BadRequestError, match="logit_bias"):
        stack.openai.chat.completions.create(**chat(logit_bias={"99999": 1}))


def test_a_models_defaults_yield_to_the_request_but_its_stops_hold(stack):
    assert every_way(stack, chat("abcdef", model="tuned"))[0][1] == "abcd"
    assert every_way(stack, chat("abcdef.g", model="tuned", max_completion_tokens=9, stop="z"))[0][1] == "abcdef"


def test_an_unseeded_job_gets_different_answers_on_two_fresh_workers(new_stack):
    assert len({content(new_stack().start().run(chat({"random": 20}))) for _ in range(2)}) == 2


@pytest.mark.parametrize(
    ("fields", "reused"),
    [({"temperature": 0}, True), ({"seed": 0}, True), ({}, False), ({"seed": 1, "cache": False}, False)],
)
def test_only_a_deterministic_request_is_answered_from_the_store(stack, fields, reused):
    body = chat("<think>hm</think>", {"random": 9}, CALL, tools=TOOLS, **fields)
    first, second = stack.run(body), stack.run(body)
    assert (first["cached"], second["cached"], second["result"]["id"]) == (False, reused, second["id"])
    assert not stack.run({**body, "top_k": 7})["cached"]
    if reused:
        state = ChatCompletionStreamState()
        for chunk in stack.openai.chat.completions.create(**body, stream=True):
            state.handle_chunk(chunk)
        assert chunk.cached
        assert summary(state.current_completion_snapshot.to_dict()["choices"][0]) == summary(
            first["result"]["choices"][0]
        )
        for job in (first, second):
            stack.http.delete(f"/v1/jobs/{job['id']}")
        assert not stack.run(body)["cached"]


def test_duplicates_in_a_batch_run_once_even_with_reuse_turned_off(new_stack):
    stack = new_stack(reuse_answers_s=0).start()
    bodies = [chat({"random": 9}, seed=n % 2) for n in range(60)] + [chat({"raise": "no"}, seed=1)] * 3
    for _ in range(2):
        batch = stack.run_batch([line(n, body) for n, body in enumerate(bodies)])
        assert sum(not job["cached"] for job in stack.jobs(batch_id=batch.id, status="succeeded")) == 2
        assert (len(set(stack.answers_of(batch).values())), batch.request_counts.failed) == (2, 3)
    assert json.dumps(stack.run(bodies[0])["cached"]) == "false"
