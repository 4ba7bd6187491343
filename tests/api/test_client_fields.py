"""What other servers' clients send, through the gateway."""

import json
import math

import openai
import pytest

from harness import content, line, text_of
from scripted import chat, script

PRICE = {"name": "price", "parameters": {"type": "object", "properties": {"item": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": function} for function in (PRICE, {"name": "clock"}, {"name": "door"})]
CALLED = {"name": "price", "arguments": '{"item": "tea"}'}
CALL = '<tool_call>\n{"name": "price", "arguments": {"item": "tea"}}\n</tool_call>'
USER = {"role": "user", "content": script("fine")}


def post(stack, body):
    return stack.http.post("/v1/completions" if "prompt" in body else "/v1/chat/completions", json=body)


def first_choice(stack, body):
    response = post(stack, {"temperature": 0, **body})
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


def after_a_call(assistant=None, result=None):
    call = {"role": "assistant", "content": None, "tool_calls": [{"id": "c", "function": CALLED}], **(assistant or {})}
    return {"messages": [USER, call, {"role": "tool", "tool_call_id": "c", "content": "3", **(result or {})}]}


def calls_of(choice):
    return [tuple(call["function"].values()) for call in choice["message"]["tool_calls"]]


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [{**USER, "cache_control": {"type": "ephemeral"}, "id": 7}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": USER["content"], "annotations": []}]}]},
        after_a_call({"provider_specific_fields": {"refusal": None}, "function_call": None}),
        after_a_call({"tool_calls": [{"id": "c", "function": {**CALLED, "note": 1}, "extra_content": {}}]}),
        after_a_call({"reasoning": "hm", "reasoning_content": "hm"}),
        after_a_call({"reasoning": "hm", "reasoning_content": ""}),
        after_a_call(result={"content": None}),
        {"tools": [{"type": "function", "function": {**PRICE, "response": {}}, "defer_loading": False}]},
        {"keep_alive": "10m"},
        {"max_tokens": 9, "n_predict": 9},
        {"repetition_penalty": 1.01, "repeat_penalty": 1.01},
        {"guided_choice": ["fine"], "structured_outputs": {"choice": ["fine"]}},
        {"functions": [PRICE]},
        {"add_generation_prompt": True, "continue_final_message": False, "echo": False},
    ],
)
def test_what_cannot_change_the_answer_is_taken(stack, fields):
    assert first_choice(stack, {"messages": [USER], **fields})["message"]["content"] == "fine"


def test_continuous_usage_is_ignored_and_the_last_chunk_has_the_usage(stack):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *_, last = stack.openai.chat.completions.create(**chat("ab"), stream=True, stream_options=options)
    assert last.usage.completion_tokens == 3


def allowing(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (chat(max_tokens=8, n_predict=9), "max_tokens and n_predict are one field"),
        (after_a_call({"reasoning": "a", "reasoning_content": "b"}), "messages[1]: reasoning_content and reasoning"),
        (chat(functions=[PRICE], tools=TOOLS), "either functions or tools"),
        (chat(functions=[PRICE], function_call={"name": "door"}), "not in tools"),
        (chat(**allowing("auto", "window")), "not in tools"),
        (chat(tool_choice="any"), "tool_choice: expected auto"),
        (chat(continue_final_message=True), "needs a last message of the assistant's"),
        (chat(add_generation_prompt=False), "add_generation_prompt"),
        (chat(min_tokens=5, max_completion_tokens=4), "min_tokens"),
        (chat(truncate_prompt_tokens=0), "truncate_prompt_tokens"),
        (chat(echo=True), "echo: this field is not supported"),
        ({"prompt": "a", "max_tokens": 0}, "0 needs echo"),
        ({"prompt": "a", "echo": True, "guided_choice": ["a"]}, "echo cannot be combined with guided_choice"),
        ({"prompt": "a", "prompt_logprobs": 0, "stream": True}, "prompt_logprobs cannot be streamed"),
    ],
)
def test_fields_that_contradict_each_other_are_refused_by_name(stack, body, words):
    response = post(stack, body)
    assert (response.status_code, words in response.json()["error"]["message"]) == (400, True), response.text


def test_legacy_functions_get_one_function_call_whole_streamed_and_as_a_line(stack):
    body = chat(CALL, CALL, functions=[PRICE], temperature=0)
    choice = first_choice(stack, body)
    assert choice["message"] == {"role": "assistant", "content": None, "function_call": CALLED}
    assert choice["finish_reason"] == "function_call"
    # The second time, the stream is made from the stored result.
    for cache in (False, True):
        stream = stack.openai.chat.completions.create(**body, stream=True, extra_body={"cache": cache})
        chunks = [chunk.choices[0] for chunk in stream]
        parts = [chunk.delta.function_call for chunk in chunks if chunk.delta.function_call]
        assert {"name": parts[0].name, "arguments": "".join(part.arguments for part in parts)} == CALLED
        assert (chunks[-1].finish_reason, any(chunk.delta.tool_calls for chunk in chunks)) == ("function_call", False)
    (record,) = stack.records(stack.run_batch([line(0, body | {"cache": False})]).output_file_id)
    assert record["response"]["body"]["choices"][0]["message"] == choice["message"]


def test_a_legacy_call_can_be_forced_and_its_result_reaches_the_model_as_a_tools_does(stack):
    forced = first_choice(stack, chat("No.", functions=[{"name": "clock"}], function_call={"name": "clock"}))
    assert forced["message"]["function_call"] == {"name": "clock", "arguments": "{}"}
    turns = [{"role": "assistant", "function_call": CALLED}, {"role": "function", "name": "price", "content": "3"}]
    legacy, modern = (post(stack, body).json() for body in ({"messages": [USER, *turns]}, after_a_call()))
    assert legacy["usage"]["prompt_tokens"] == modern["usage"]["prompt_tokens"]


def test_only_allowed_tools_are_called(stack):
    assert first_choice(stack, chat("No.", **allowing("auto", "clock")))["message"]["content"] == "No."
    assert calls_of(first_choice(stack, chat(CALL, **allowing("auto", "price")))) == [tuple(CALLED.values())]
    assert calls_of(first_choice(stack, chat(CALL, **allowing("required", "clock", "door"))))[0][0] == "clock"
    wish = CALL.replace("price", "clock")
    assert calls_of(first_choice(stack, chat(wish, **allowing("auto", "price"))))[0][0] == "price"


@pytest.mark.parametrize("parameters", [{}, {"type": "object"}, {"type": "object", "properties": {}}])
def test_a_function_with_no_parameters_is_called_with_none(stack, parameters):
    tools = [{"type": "function", "function": {"name": "price", "parameters": parameters}}]
    assert calls_of(first_choice(stack, chat(CALL, tools=tools, tool_choice="required")))[0] == ("price", "{}")


def test_a_required_call_may_take_a_map(stack):
    notes = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "string"}}
    tools = [{"type": "function", "function": {"name": "price", "parameters": {"properties": {"item": notes}}}}]
    body = chat(CALL.replace('"tea"', '{"a": "b"}'), tools=[*tools, TOOLS[1]], tool_choice="required")
    assert calls_of(first_choice(stack, body)) == [("price", '{"item": {"a": "b"}}')]


def test_the_assistants_last_message_is_continued(stack):
    body = {"messages": [USER, {"role": "assistant", "content": "So"}], "cache": False}
    answered = post(stack, body).json()["usage"]["prompt_tokens"]
    continued = post(stack, body | {"continue_final_message": True, "add_generation_prompt": False}).json()
    # The prompt lacks the marker that opens an answer.
    assert continued["usage"]["prompt_tokens"] == answered - 1


def test_an_echo_has_the_prompts_tokens_and_their_log_probabilities_whole_and_streamed(stack):
    prompt = script({"random": 1}, "b") + "<|answer|>x"
    fields = {"model": "scripted", "prompt": prompt, "echo": True, "logprobs": 2}
    (scored,) = stack.openai.completions.create(**fields, max_tokens=0).choices
    logprobs = scored.logprobs
    assert (scored.text, "".join(logprobs.tokens), scored.finish_reason) == (prompt, prompt, "length")
    assert (logprobs.token_logprobs[0], logprobs.top_logprobs[0]) == (None, None)
    assert logprobs.token_logprobs[-1] == pytest.approx(-math.log(26))
    chunks = [chunk.choices[0] for chunk in stack.openai.completions.create(**fields, max_tokens=1, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == prompt + "b"
    assert [p for chunk in chunks if chunk.logprobs for p in chunk.logprobs.token_logprobs][
        :-1
    ] == logprobs.token_logprobs
    assert first_choice(stack, {"prompt": [list(b"ab")], "echo": True, "max_tokens": 0})["text"] == "ab"


def test_prompt_logprobs_come_in_vllms_form(stack):
    choice = first_choice(stack, {"prompt": script("ab") + "<|answer|>a", "prompt_logprobs": 1})
    assert (choice["text"], choice["logprobs"], choice["prompt_logprobs"][0]) == ("b", None, None)
    assert choice["prompt_logprobs"][-1] == {str(ord("a")): {"logprob": 0, "rank": 1, "decoded_token": "a"}}


def test_a_prompt_that_is_too_long_has_the_words_that_litellm_and_langchain_look_for(stack):
    with pytest.raises(openai.BadRequestError) as refusal:
        stack.openai.chat.completions.create(**chat("x" * 9000))
    for words in ("prompt is too long", "this model's maximum context length is 8192", "exceeds the context window"):
        assert words in str(refusal.value)


def test_a_misfit_is_sampled_again_unless_it_was_streamed(stack):
    body = chat('"', {"random": 1}, '"', temperature=0, guided_json={"type": "string", "not": {"const": "a"}})
    job = stack.run(body)
    assert json.loads(content(job)) != "a"
    assert text_of(stack.events(job["id"])) == content(job)
    with pytest.raises(openai.APIError, match="does not fit the schema"):
        list(stack.openai.chat.completions.create(**chat(), stream=True, extra_body=body | {"cache": False}))
