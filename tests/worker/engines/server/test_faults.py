"""The queue's promises, on a server that misbehaves."""

import base64
import io
import itertools
import threading

import openai
import pytest
from PIL import Image

from faulty_server import FaultyServer
from harness import Stack, content, line, text_of, until
from inferq_shared.limits import MAX_SAMPLINGS
from inferq_worker.engines.server.retries import MAX_OWN_FAULTS
from pictures import data_url, image_part, saved, square


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    server = FaultyServer().start()
    model = {"source": server.url, "slots": 2, "upstream_api_key": "secret"}
    stack = Stack(tmp_path_factory.mktemp("faults"), {"model": model}, api_key="first", reuse_answers_s=0)
    try:
        yield stack.start(), server
    finally:
        stack.stop()
        server.stop()
    assert "Traceback" not in stack.log.read_text()


@pytest.fixture
def stack(served):
    return served[0]


@pytest.fixture
def server(served):
    served[1].reset()
    return served[1]


@pytest.fixture
def own_server():
    server = FaultyServer()
    yield server
    server.stop()


def say(text, **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


def at_first(fault, times=1):
    tries = itertools.count()
    return lambda handler, text: next(tries) < times and fault(handler)


def error_in_stream(handler):
    handler.open_stream()
    handler.chunk({"error": {"message": "The engine is dead.", "code": 500}})
    return True


FAULTS = {
    "429": lambda handler: handler.fail(429, Retry_After=0),
    "500": lambda handler: handler.fail(500),
    "503": lambda handler: handler.fail(503),
    "a proxy's page": lambda handler: handler.send(b"<html>Bad gateway</html>", 502),
    "not JSON": lambda handler: handler.send(b"\xff\xfe"),
    "not OpenAI's form": lambda handler: handler.send({"choices": [7]}),
    "no reply": lambda handler: True,
    "an error in the stream": error_in_stream,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_servers_fault_is_tried_again_and_is_not_the_jobs(stack, server, fault):
    server.on_request = at_first(FAULTS[fault], times=2)
    job = stack.run(say("one two"))
    assert (content(job), job["attempts"], len(server.bodies)) == ("one two", 1, 3)
    assert text_of(stack.events(job["id"])) == "one two"
    server.on_request = at_first(FAULTS[fault], times=3)
    batch = stack.run_batch([line(n, say(f"line {n}")) for n in range(4)])
    assert stack.answers_of(batch) == {str(n): f"line {n}" for n in range(4)}


@pytest.mark.parametrize(
    ("message", "code"),
    [("No such role.", "invalid_request"), ("It exceeds the available context size.", "context_length_exceeded")],
)
def test_a_refusal_fails_the_job_at_once_in_the_servers_words(stack, server, message, code):
    server.on_request = lambda handler, text: handler.fail(400, message)
    with pytest.raises(openai.BadRequestError, match=message) as refusal:
        stack.openai.chat.completions.create(model="model", stream=True, **say("no"))
    assert (refusal.value.code, len(server.bodies)) == (code, 1)
    assert ("prompt is too long: it exceeds the context window" in str(refusal.value)) == (code != "invalid_request")


def test_a_line_that_always_makes_a_working_server_fail_does_not_hold_up_its_batch(stack, server):
    server.on_request = lambda handler, text: text == "poison" and handler.fail(500, "No pictures here.")
    batch = stack.run_batch([line(text, say(text)) for text in ("poison", "one", "two", "three")])
    assert (batch.request_counts.completed, server.texts.count("poison")) == (3, MAX_OWN_FAULTS)
    assert "No pictures here." in str(stack.records(batch.error_file_id))


def test_lines_that_fail_whenever_they_run_together_take_turns(stack, server):
    together = threading.Barrier(2)

    def overflow(handler, text):
        try:
            together.wait(1)
        except threading.BrokenBarrierError:
            return together.reset()
        return handler.fail(500, "Context size has been exceeded.")

    server.on_request = overflow
    assert stack.run_batch([line(n, say(f"long {n}")) for n in range(2)]).request_counts.completed == 2
    assert len(server.bodies) <= 6


def test_a_broken_stream_restarts_and_is_never_spliced(stack, server):
    heard = threading.Event()
    server.on_request = at_first(lambda handler: handler.answer("a false start", finish=False) and heard.wait(60))
    job_id = stack.submit(say("the whole answer"))
    with stack.subscribe(job_id) as stream:
        events = []
        for event in stream:
            events.append(event)
            if text_of(events) == "a false start":
                heard.set()
    restart = [event["event"] for event in events].index("restart")
    assert (text_of(events[:restart]), text_of(events[restart:])) == ("a false start", "the whole answer")
    assert content(stack.ended(job_id)) == "the whole answer"


@pytest.mark.parametrize("how", ["cancel", "timeout"])
def test_a_cancel_or_a_timeout_closes_the_request(stack, server, how):
    closed = threading.Event()
    server.on_request = lambda handler, text: handler.wait_for_hang_up() and (closed.set() or True)
    job_id = stack.submit(say("for ever"), **({"timeout_s": 0.5} if how == "timeout" else {}))
    until(lambda: server.bodies)
    if how == "cancel":
        stack.http.post(f"/v1/jobs/{job_id}/cancel").raise_for_status()
    assert closed.wait(60)
    job = stack.ended(job_id)
    assert (job["error"]["code"] if job["error"] else job["status"]) == {"cancel": "cancelled"}.get(how, how)


def test_an_urgent_job_and_another_key_get_into_a_server_that_a_batch_fills(stack, server):
    release = threading.Event()
    server.on_request = lambda handler, text: text.startswith("line") and not release.wait(60)
    batch_id = stack.start_batch([line(n, say(f"line {n}")) for n in range(20)])
    until(lambda: len(server.bodies) == 2)
    assert content(stack.run(say("urgent"))) == "urgent"
    other = stack.as_key("second")
    assert other.answers_of(other.run_batch([line(0, say("small"))])) == {"0": "small"}
    assert len({text for text in server.texts if text.startswith("line")}) == 2
    release.set()
    assert stack.answers_of(stack.ended_batch(batch_id)) == {str(n): f"line {n}" for n in range(20)}


def test_a_prefixs_first_line_goes_ahead_of_its_followers(stack, server):
    arrived_by_then = {}

    def hold_leaders(handler, text):
        if handler.body.get("stream"):
            # A follower that did not wait would be here long before this gives up.
            threading.Event().wait(0.5)
            arrived_by_then[text[0]] = sum(other[0] == text[0] for other in server.texts)

    server.on_request = hold_leaders
    batch = stack.run_batch([line(f"{d}{n}", say(f"{d * 1000} {n}")) for n in range(2) for d in "ab"])
    assert (batch.request_counts.completed, arrived_by_then) == (4, {"a": 1, "b": 1})


def test_the_server_gets_pictures_as_bytes_and_never_a_url(stack, server):
    job = stack.run(say([image_part(f"{server.url}/models")]))
    assert (job["error"]["code"], server.keys, server.bodies) == ("invalid_image_url", [], [])
    exif = Image.Exif()
    exif[274] = 6
    plain, sideways = saved(square("red")), saved(Image.new("RGBA", (40, 20)), "WEBP", exif=exif)
    assert content(stack.run(say([image_part(data_url(data), "high") for data in (plain, sideways)])))
    sent = [base64.b64decode(part["image_url"]["url"].partition(",")[2]) for part in server.texts[0]]
    upright = Image.open(io.BytesIO(sent[1]))
    assert (sent[0], upright.format, upright.size, upright.getpixel((0, 0))) == (plain, "JPEG", (20, 40), (255,) * 3)


@pytest.mark.parametrize(
    "fields",
    [
        {"top_k": 5},
        {"guided_regex": "a+"},
        {"no_repeat_ngram_size": 2},
        {"min_tokens": 1},
        {"stop_token_ids": [1]},
        {"truncate_prompt_tokens": 9},
    ],
)
def test_a_field_that_the_server_would_ignore_is_refused_by_name(stack, server, fields):
    error = stack.run(say("no", **fields))["error"]
    assert (error["code"], [error["param"]], server.bodies) == ("unsupported_parameter", list(fields), [])


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_choice": ["yes", "no"]},
        {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "required"},
    ],
)
def test_a_constraint_that_the_server_ignores_is_an_error_and_not_an_answer(stack, server, fields):
    assert stack.run(say("perhaps", **fields))["error"]["code"] == "engine_error"


def test_an_answer_that_does_not_fit_its_schema_is_asked_for_again_unless_it_was_streamed(stack, server):
    body = say("7", guided_json={"type": "integer", "maximum": 9}, temperature=0)
    server.on_request = at_first(lambda handler: handler.answer("70"))
    job = stack.run(body)
    assert (content(job), text_of(stack.events(job["id"])), job["result"]["usage"]["completion_tokens"]) == (
        "7",
        "7",
        2,
    )
    assert [sent["temperature"] > 0 for sent in server.bodies] == [False, True]
    server.on_request = lambda handler, text: handler.answer("seventy")
    for stream, samplings in [(False, MAX_SAMPLINGS), (True, 1)]:
        server.bodies.clear()
        error = stack.run(body | {"stream": stream})["error"]
        assert (error["code"], "is not JSON" in error["message"], len(server.bodies)) == (
            "invalid_answer",
            True,
            samplings,
        )


def test_legacy_functions_reach_the_server_as_tools_and_come_back_as_a_function_call(stack, server):
    function = {"name": "f", "arguments": "{}"}

    def call(handler, text):
        handler.open_stream()
        for part in ({"id": "a", "function": {"name": "f", "arguments": "{"}}, {"function": {"arguments": "}"}}):
            handler.chunk({"choices": [{"delta": {"tool_calls": [{"index": 0, **part}]}}]})
        usage = {"prompt_tokens": 1, "completion_tokens": 2}
        handler.chunk({"choices": [{"delta": {}, "finish_reason": "tool_calls"}], "usage": usage})
        return True

    server.on_request = call
    (choice,) = stack.run(say("call", functions=[{"name": "f"}]))["result"]["choices"]
    assert (choice["message"]["function_call"], choice["finish_reason"]) == (function, "function_call")
    assert (server.bodies[0]["tools"][0]["function"]["name"], server.bodies[0]["parallel_tool_calls"]) == ("f", False)


def test_a_server_with_no_logprobs_still_chooses(stack, server):
    job = stack.run(
        say('{"answer":"no"}', guided_choice=['{"answer": "yes"}', '{"answer": "no"}'], choice_probabilities=True)
    )
    assert (content(job), "choice_probabilities" in job["result"]["choices"][0]) == ('{"answer": "no"}', False)


def test_a_backlog_outlasts_a_server_that_is_away_and_says_why_it_waits(new_stack, own_server):
    stack = new_stack({"model": {"source": own_server.url, "slots": 2}}).start(wait_for="/health")
    batch_id = stack.start_batch([line(n, say(f"line {n}")) for n in range(10)])

    def reason():
        return (stack.batch(batch_id).waiting or {}).get("message", "")

    until(lambda: "connection to the server failed" in reason())

    def die_at_the_fifth(handler, text):
        if len(own_server.bodies) == 5:
            own_server.status = 500

    own_server.on_request = die_at_the_fifth
    own_server.start()
    until(lambda: "answered 500" in reason())
    own_server.status = 200
    assert stack.answers_of(stack.ended_batch(batch_id)) == {str(n): f"line {n}" for n in range(10)}


def test_a_silent_server_is_asked_again(new_stack, own_server):
    own_server.start().on_request = at_first(lambda handler: handler.wait_for_hang_up())
    stack = new_stack({"model": {"source": own_server.url}}, hang_timeout_s=3).start()
    assert stack.answers_of(stack.run_batch([line(0, say("again"))])) == {"0": "again"}
    assert [body.get("stream") for body in own_server.bodies] == [None, True]


def test_keys_get_cache_salts_of_their_own_and_a_model_is_named_among_several(new_stack, own_server):
    own_server.start().owned_by, own_server.models = "vllm", ["small", "large"]
    named = {"source": own_server.url, "upstream_model": "large", "upstream_api_key": "secret"}
    stack = new_stack({"named": named, "vague": {"source": own_server.url}}, api_key="first").start("/health")
    for user in (stack, stack.as_key("second"), stack):
        assert content(user.run(say("salted", model="named"))) == "salted"
    first, second, again = (body for body in own_server.bodies if "cache_salt" in body)
    assert first["cache_salt"] == again["cache_salt"] != second["cache_salt"]
    assert (first["model"], set(own_server.keys)) == ("large", {"Bearer secret", None})
    with pytest.raises(openai.InternalServerError, match="Set upstream_model to one: small, large"):
        stack.openai.chat.completions.create(model="vague", **say("which"))
