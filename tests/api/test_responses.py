"""The Responses API: whole, streamed, stored and as a batch line."""

import itertools
import typing

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseItemList, ResponseStreamEvent, response_create_params

from harness import Stack, ask, job_id_of, line, parse_events, until
from inferq_shared.limits import MAX_MESSAGES
from inferq_shared.protocol.responses.request import ResponseRequest
from pictures import data_url, saved, square
from scripted import TEMPLATE, chat, script

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "name": "weather", "parameters": CITY}, {"type": "function", "name": "time"}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>'
ROME = ("function_call", 'weather{"city": "Rome"}')
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def gifted(tmp_path_factory):
    """A model that sees and reasons, under several names."""
    template = TEMPLATE.replace("<|answer|>", "<|answer|>{{ '<think>\\n\\n</think>' if enable_thinking is false }}")
    model = {"source": "org/gifted", "engine": "seeing:load", "chat_template": template, "aliases": ["gpt-4o-mini"]}
    stack = Stack(tmp_path_factory.mktemp("responses"), {"scripted": {**model, "defaults": {"max_tokens": 200}}})
    try:
        yield stack.start()
    finally:
        stack.stop()
    assert "Traceback" not in stack.log.read_text()


def said(item):
    text = item["name"] + item["arguments"] if item["type"] == "function_call" else item["content"][0]["text"]
    return item["type"], text


def summary(response):
    Response.model_validate(response)
    return [said(item) for item in response["output"]], response["status"]


def stream(stack, body):
    events = list(parse_events(stack.http.post("/v1/responses", json={**body, "stream": True}).iter_lines()))
    assert all(event["event"] == EVENT.validate_python(event["data"]).type for event in events)
    assert [event["data"]["sequence_number"] for event in events] == list(range(len(events)))
    return [event["data"] for event in events]


def every_way(stack, body):
    """A response's items and status, which must not depend on how it was asked for."""
    whole = stack.http.post("/v1/responses", json=body).json()
    assert stack.http.get(f"/v1/responses/{whole.get('id')}").json() == whole
    events = stream(stack, body)
    final = events[-1]["response"]
    assert (stack.response_events(final["id"]), events[-1]["type"]) == (events, f"response.{final['status']}")
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == final["output"]
    for item in final["output"]:
        deltas = "".join(event.get("delta", "") for event in events if event.get("item_id") == item["id"])
        assert item.get("name", "") + deltas == said(item)[1]
    assert summary(final) == summary(whole)
    return summary(whole)


def chat_of(stack, response):
    return stack.http.get(f"/v1/jobs/{job_id_of(response)}/request").json()


def transcript(stack, response):
    messages = chat_of(stack, response)["messages"]
    return [(message["role"], "".join(part["text"] for part in message["content"])) for message in messages]


@pytest.mark.parametrize(
    ("body", "items", "status"),
    [
        (ask("Hello"), [("message", "Hello")], "completed"),
        (ask(), [("message", "")], "completed"),
        (ask("abcdef", max_output_tokens=3), [("message", "abc")], "incomplete"),
        (ask("one two", stop=" t"), [("message", "one")], "completed"),
        (ask("So.", CALL, CALL, tools=TOOLS), [("message", "So."), ROME, ROME], "completed"),
        (ask(CALL, "Done.", tools=TOOLS), [ROME, ("message", "Done.")], "completed"),
        (ask(CALL, CALL, tools=TOOLS, parallel_tool_calls=False), [ROME], "completed"),
        (ask(CALL, tools=TOOLS, max_output_tokens=50), [("function_call", 'weather{"cit')], "incomplete"),
        (ask(CALL, tools=TOOLS, tool_choice="none"), [("message", CALL)], "completed"),
    ],
)
def test_whole_streamed_and_stored_responses_agree_and_fit_the_openai_packages_types(stack, body, items, status):
    assert every_way(stack, body) == (items, status)


def test_a_stream_opens_and_closes_each_item_and_part(stack):
    assert [event["type"].removeprefix("response.") for event in stream(stack, ask("a"))] == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "completed"),
    ]


@pytest.mark.parametrize(
    "choice",
    [{"type": "function", "name": "weather"}, {"type": "allowed_tools", "mode": "required", "tools": TOOLS[:1]}],
    ids=["named", "allowed"],
)
def test_a_call_can_be_required(stack, choice):
    (call,) = stack.openai.responses.create(**ask("No", tools=TOOLS, tool_choice=choice)).output
    assert (call.name, call.arguments in ('{"city": "Oslo"}', '{"city": "Rome"}')) == ("weather", True)


def test_only_an_allowed_tool_can_be_called(stack):
    choice = {"type": "allowed_tools", "tools": TOOLS[1:]}
    response = stack.openai.responses.create(**ask(CALL, tools=TOOLS, tool_choice=choice, max_output_tokens=200))
    assert {item.name for item in response.output if item.type == "function_call"} == {"time"}


def test_the_openai_packages_helpers_parse_an_answer_that_is_held_to_its_format(stack):
    class Place(pydantic.BaseModel):
        city: typing.Literal["Rome"]

    assert stack.openai.responses.parse(**ask("No"), text_format=Place).output_parsed == Place(city="Rome")
    with stack.openai.responses.stream(**ask("No"), text_format=Place) as events:
        assert events.get_final_response().output_parsed == Place(city="Rome")


def test_a_response_repeats_its_request_and_gives_usage_and_logprobs(stack):
    given = {"instructions": "Be brief.", "metadata": {"a": "b"}, "temperature": 0.5, "top_logprobs": 2}
    response = stack.openai.responses.create(**ask("abc", **given), text={"verbosity": "low"})
    assert given.items() <= response.to_dict().items()
    assert transcript(stack, response) == [("system", "Be brief."), ("user", script("abc"))]
    assert (response.usage.output_tokens, response.usage.input_tokens) == (4, len('system: Be brief.user: ["abc"]') + 3)
    logprobs = response.output[0].content[0].logprobs
    assert [(entry.token, len(entry.top_logprobs)) for entry in logprobs] == [("a", 2), ("b", 2), ("c", 2)]


def test_a_reused_answer_is_a_response_of_its_own(stack):
    first = stack.openai.responses.create(**(body := ask("reused", temperature=0)))
    assert every_way(stack, body) == ([("message", "reused")], "completed")
    second = stack.openai.responses.create(**body)
    assert (second.cached, second.output[0].id == first.output[0].id) == (True, False)


def test_reasoning_is_an_item_that_can_be_sent_back(gifted):
    body = ask("<think>hm</think>", CALL, tools=TOOLS, reasoning={"effort": "low", "summary": "auto"})
    assert every_way(gifted, body) == ([("reasoning", "hm"), ROME], "completed")
    first = gifted.openai.responses.create(**body)
    result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "sunny"}
    second = gifted.openai.responses.create(input=[{"role": "user", "content": "?"}, *first.output, result])
    _, turn, answer = chat_of(gifted, second)["messages"]
    assert (turn["reasoning_content"], turn["tool_calls"][0]["id"]) == ("hm", answer["tool_call_id"])
    assert (chat_of(gifted, first)["reasoning_effort"], first.usage.output_tokens_details.reasoning_tokens > 0) == (
        "low",
        True,
    )


def test_a_picture_makes_a_vision_job_and_stays_in_the_conversation(gifted):
    picture = {"type": "input_image", "image_url": data_url(saved(square("red"))), "detail": "low"}
    first = gifted.openai.responses.create(input=[{"role": "user", "content": [picture]}])
    second = gifted.openai.responses.create(input="And?", previous_response_id=first.id)
    assert [(r.output_text, gifted.job(job_id_of(r))["kind"]) for r in (first, second)] == [("ff0000", "vision")] * 2


def test_a_models_defaults_apply(gifted):
    response = gifted.openai.responses.create(**ask({"random": 300}))
    assert (len(response.output_text), response.incomplete_details.reason) == (200, "max_output_tokens")


@pytest.mark.parametrize("name", ["gpt-4o-mini", "org/gifted", "gpt-4o-mini:thinking"])
def test_an_alias_or_a_hub_id_names_the_same_workers(gifted, name):
    assert gifted.openai.responses.create(**ask("a", model=name)).model == "scripted"
    assert gifted.openai.chat.completions.create(**chat("a", model=name)).model == "scripted"
    assert gifted.answers_of(gifted.run_batch([line(1, chat("a", model=name))])) == {"1": "a"}
    assert gifted.openai.models.retrieve(name).aliases == ["gpt-4o-mini", "org/gifted"]


def test_a_chain_carries_items_but_not_instructions_and_outlives_its_earlier_links(stack):
    first = stack.openai.responses.create(**ask(CALL, tools=TOOLS, instructions="Old."))
    result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "sunny"}
    second = stack.openai.responses.create(input=[result], previous_response_id=first.id)
    stack.openai.responses.delete(first.id)
    third = stack.openai.responses.create(input="More.", instructions="New.", previous_response_id=second.id)
    assert transcript(stack, third) == [
        *(("system", "New."), ("user", script(CALL)), ("assistant", "")),
        *(("tool", "sunny"), ("assistant", CALL), ("user", "More.")),
    ]
    page = ResponseItemList.model_validate(stack.http.get(f"/v1/responses/{third.id}/input_items").json())
    items = list(stack.openai.responses.input_items.list(third.id, order="asc", limit=2))
    assert [item.type for item in items] == ["message", "function_call", "function_call_output", "message", "message"]
    assert ([item.id for item in items], items[1].id) == ([item.id for item in page.data[::-1]], first.output[0].id)
    with pytest.raises(openai.BadRequestError) as refused:
        stack.openai.responses.create(input="Again.", previous_response_id=first.id)
    assert refused.value.code == "previous_response_not_found"


def test_items_may_share_an_id_hold_unknown_keys_or_refer_to_an_output(stack):
    first = stack.openai.responses.create(**ask("said"))
    items = [{"role": "user", "content": text, "id": "same", "note": 1} for text in "ab"]
    second = stack.openai.responses.create(
        input=[items[0], {"type": "item_reference", "id": first.output[0].id}, items[1]]
    )
    assert transcript(stack, second) == [("user", "a"), ("assistant", "said"), ("user", "b")]
    assert len({item.id for item in stack.openai.responses.input_items.list(second.id, limit=1)}) == 3


def test_a_chain_has_the_limits_of_one_request(stack):
    notes = [{"type": "reasoning", "summary": []}] * (MAX_MESSAGES - 1)
    many = stack.openai.responses.create(input="a", extra_body={"input": [*notes, {"role": "user", "content": "a"}]})
    # A summary is not shown to the model beside the reasoning itself.
    note = {
        "type": "reasoning",
        "summary": [{"type": "text", "text": "x" * 17 * 2**20}],
        "content": [{"type": "text", "text": "x"}],
    }
    large = stack.http.post("/v1/responses", json={"input": [note, {"role": "user", "content": "a"}]}).json()
    for previous, items, limit in [(many.id, "b", "10,000 items"), (large["id"], [note], "32 MB")]:
        reply = stack.http.post("/v1/responses", json={"input": items, "previous_response_id": previous})
        assert (reply.status_code, limit in reply.text) == (413, True)
        stack.openai.responses.delete(previous)


def test_earlier_turns_are_cut_only_if_truncation_is_asked_for(stack):
    items = [{"role": "user", "content": "x" * 9000}, {"role": "user", "content": script("fits")}]
    response = stack.openai.responses.create(input=items, truncation="auto")
    assert (response.output_text, response.truncated) == ("fits", True)
    assert stack.http.post("/v1/responses", json={"input": items}).json()["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("streamed", [False, True])
def test_a_response_that_is_not_to_be_stored_cannot_be_read_and_leaves_no_job(stack, streamed):
    body = ask("private", store=False)
    response = stream(stack, body)[-1]["response"] if streamed else stack.http.post("/v1/responses", json=body).json()
    assert summary(response) == ([("message", "private")], "completed")
    assert stack.http.get(f"/v1/responses/{response['id']}").status_code == 404
    until(lambda: stack.http.get(f"/v1/jobs/{job_id_of(Response(**response))}").status_code == 404)


@pytest.mark.parametrize("store", [False, True])
def test_an_idempotency_key_gives_the_same_response(stack, store):
    key = {"extra_headers": {"Idempotency-Key": f"response {store}"}, "store": store}
    first, second = (stack.openai.responses.create(**ask({"random": 9}, **key)) for _ in range(2))
    assert first == second
    with pytest.raises(openai.ConflictError):
        stack.openai.responses.create(**ask("other", **key))


def test_a_caller_who_hangs_up_cancels_a_response_unless_it_is_in_the_background(stack, gate):
    ids = []
    for background in (True, False):
        with stack.openai.responses.create(**ask("a", {"wait": gate}, background=background), stream=True) as events:
            ids.append(next(events).response.id)
    until(lambda: stack.openai.responses.retrieve(ids[1]).status == "cancelled")
    gate.touch()
    assert summary(stack.response_events(ids[0])[-1]["response"]) == ([("message", "a")], "completed")


def test_a_background_stream_resumes_after_any_event_live_or_late(stack, gate):
    response = stack.openai.responses.create(**ask("ab", {"wait": gate}, CALL, tools=TOOLS, background=True))
    assert (response.status, response.output) == ("queued", [])
    with stack.follow_response(response.id) as events:
        seen = list(itertools.islice(events, 6))
    assert stack.openai.responses.retrieve(response.id).status == "in_progress"
    with pytest.raises(openai.BadRequestError, match="has not ended"):
        stack.openai.responses.create(input="Next.", previous_response_id=response.id)
    with stack.follow_response(response.id, starting_after=5) as events:
        gate.touch()
        seen += events
    assert [event["sequence_number"] for event in seen] == list(range(len(seen)))
    for number in range(len(seen)):
        assert stack.response_events(response.id, starting_after=number) == seen[number + 1 :]
    with stack.openai.responses.stream(response_id=response.id, starting_after=3) as events:
        assert events.get_final_response().output_text == "ab"


def test_cancelling_or_deleting_a_response_ends_its_streams(stack, gate):
    cancelled, deleted = (stack.openai.responses.create(**ask("a", {"wait": gate}, background=True)) for _ in range(2))
    with stack.follow_response(cancelled.id) as events:
        number = next(event for event in events if "delta" in event)["sequence_number"]
        assert stack.openai.responses.cancel(cancelled.id).status == "cancelled"
        assert list(events)[-1]["response"]["status"] == "cancelled"
    (last,) = stack.response_events(cancelled.id, starting_after=number)
    assert (last["sequence_number"], last["response"]["status"]) == (number + 1, "cancelled")
    with stack.follow_response(deleted.id) as events:
        next(events)
        stack.openai.responses.delete(deleted.id)
        assert list(events)[-1]["error"]["code"] == "not_found"
    assert stack.http.get(f"/v1/responses/{deleted.id}").status_code == 404


def test_a_failure_is_an_error_and_then_a_failed_response(stack, gate):
    with stack.openai.responses.create(**ask("a", {"wait": gate}, {"raise": "boom"}), stream=True) as events:
        response_id = next(events).response.id
        next(event for event in events if event.type == "response.output_text.delta")
        gate.touch()
        with pytest.raises(openai.APIError, match="boom"):
            list(events)
    *_, error, failed = map(EVENT.validate_python, stack.response_events(response_id))
    assert (error.code, failed.type, failed.response.error.code) == ("engine_error", "response.failed", "server_error")
    too_long = stack.openai.responses.create(**ask("x" * 9000, background=True))
    error = Response(**stack.response_events(too_long.id)[-1]["response"]).error
    assert (error.code, error.param) == ("invalid_prompt", "input")


def user(*parts):
    return {"input": [{"role": "user", "content": parts}]}


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("fields", "param", "named"),
    [
        ({"tools": [*TOOLS, {"type": "web_search"}]}, "tools[2]", "web_search"),
        ({"tools": [{"type": "custom", "name": "a"}]}, "tools[0]", "custom"),
        ({"tools": [{"type": "function", "name": "a b"}]}, "tools[0].name", "pattern"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "file_search"),
        ({"tool_choice": {"type": "allowed_tools", "tools": TOOLS}}, None, "not in tools"),
        ({"input": [{"type": "computer_call"}]}, "input[0]", "computer_call"),
        ({"input": [{"type": "function_call_output", "call_id": "c", "output": ""}]}, "input", "call_id 'c'"),
        ({"input": []}, "input", "at least one"),
        ({"input": "x" * 9000}, "input", "8192"),
        (user({"type": "input_file", "file_id": "f"}), "input[0].message.content[0]", "input_file"),
        (user({"type": "input_image", "file_id": "f"}), "input[0].message.content[0].input_image", "file_id"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}}, "text.format", "text.format"),
        ({"conversation": "conv_1"}, "conversation", "not supported"),
        ({"messages": []}, "messages", "not supported"),
        ({"temperature": 3}, "temperature", "2"),
        ({"background": True, "store": False}, None, "background needs store"),
        ({"previous_response_id": "\0"}, "previous_response_id", "no response"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(stack, streamed, fields, param, named):
    reply = stack.http.post("/v1/responses", json=ask("a", stream=streamed) | fields)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"], named in error["message"]) == (400, param, True), error


def test_every_field_of_the_openai_package_is_honoured_ignored_or_known_to_be_refused():
    theirs = set(typing.get_type_hints(response_create_params.ResponseCreateParamsStreaming))
    refused = {"access_programs", "context_management", "conversation", "image", "moderation", "prompt"}
    assert theirs - set(ResponseRequest.model_fields) - ResponseRequest.ignored <= refused


def test_a_batch_of_responses_gives_responses_and_a_bad_line_fails_alone(stack):
    earlier = stack.openai.responses.create(**ask("earlier"))
    bodies = {
        "call": ask("So.", CALL, tools=TOOLS),
        "unstored": ask("b", store=False),
        "chained": {"input": "More.", "previous_response_id": earlier.id},
        "hosted": ask(tools=[{"type": "mcp"}]),
        "chat": chat("a"),
        "long": ask("x" * 9000),
    }
    batch = stack.run_batch([line(n, body, "/v1/responses") for n, body in bodies.items()], endpoint="/v1/responses")
    answers = [record["response"]["body"] for record in stack.records(batch.output_file_id)]
    items = [[("message", "So."), ROME], [("message", "b")], [("message", "earlier")]]
    assert [summary(answer)[0] for answer in answers] == items
    assert batch.usage.output_tokens == sum(answer["usage"]["output_tokens"] for answer in answers)
    assert [record["error"]["param"] for record in stack.records(batch.error_file_id)] == [
        "tools[0]",
        "messages",
        "input",
    ]
    assert stack.http.get(f"/v1/responses/{answers[0]['id']}").json() == answers[0]
    assert stack.http.get(f"/v1/responses/{answers[1]['id']}").status_code == 404


def test_a_plain_job_is_no_response(stack):
    assert stack.http.get(f"/v1/responses/{stack.submit(chat()).replace('job_', 'resp_')}").status_code == 404
