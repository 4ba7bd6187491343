import json
import socket

import httpx
import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from harness import content, parse_events, until
from scripted import chat, script
from services import nginx

FOX = [{"hex": "f09f"}, {"hex": "a68a"}]


@pytest.mark.parametrize(
    ("body", "text", "finish_reason"),
    [
        (chat(*FOX), "🦊", "stop"),
        (chat(*FOX, max_tokens=1), "\ufffd", "length"),
        (chat("ok E", "N", "D more", stop=["END"]), "ok ", "stop"),
        (chat("THE ", "EN", stop="END"), "THE EN", "stop"),
        (chat("abcdef", max_tokens=3), "abc", "length"),
        (chat("abcdef", max_completion_tokens=2), "ab", "length"),
        (chat(), "", "stop"),
    ],
)
def test_streamed_collected_and_stored_answers_agree(stack, body, text, finish_reason):
    whole = stack.openai.chat.completions.create(**body)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (text, finish_reason)
    chunks = list(stack.openai.chat.completions.create(**body, stream=True))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [finish_reason]
    assert chunks[0].choices[0].delta.role == "assistant"
    assert content(stack.job(chunks[0].id)) == content(stack.job(whole.id)) == text


def test_responses_fit_the_openai_packages_types_and_usage_comes_last(stack):
    whole = ChatCompletion.model_validate(stack.http.post("/v1/chat/completions", json=chat("abc")).json())
    body = chat("abc", stream=True, stream_options={"include_usage": True})
    *events, done = parse_events(stack.http.post("/v1/chat/completions", json=body).iter_lines())
    *chunks, last = [ChatCompletionChunk.model_validate(event["data"]) for event in events]
    assert (done["data"], last.choices) == ("[DONE]", [])
    assert all(chunk.usage is None for chunk in chunks)
    prompt_tokens = len('user: ["abc"]') + 2
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (prompt_tokens, 4)
    assert last.usage.total_tokens == prompt_tokens + 4
    assert last.usage.prompt_tokens_details.cached_tokens == prompt_tokens - 1


def test_raw_completions_work_streamed_or_not(stack):
    prompt = script("one two") + "<|answer|>"
    whole = stack.openai.completions.create(model="scripted", prompt=[prompt], stop=" t")
    chunks = list(stack.openai.completions.create(model="scripted", prompt=prompt, stream=True))
    assert (whole.object, whole.choices[0].text) == ("text_completion", "one")
    assert "".join(chunk.choices[0].text for chunk in chunks) == "one two"


def test_models_are_listed(stack):
    assert [model.id for model in stack.openai.models.list()] == ["scripted"]
    assert stack.openai.models.retrieve("scripted").state == "ready"
    with pytest.raises(openai.NotFoundError, match="scripted"):
        stack.openai.models.retrieve("org/other")


def test_fields_that_ask_for_nothing_are_accepted(stack):
    idle = {"n": 1, "user": "u", "frequency_penalty": 0.0, "logprobs": False, "tools": [], "stop": None, "store": True}
    reply = stack.openai.chat.completions.create(**chat("a", **idle)).choices[0].message
    messages = [*chat("b")["messages"], reply.model_dump(), {"role": "user", "content": "again"}]
    assert stack.openai.chat.completions.create(model="scripted", messages=messages).choices[0].message.content == "b"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "message"),
    [
        (chat("x", top_p=2), "top_p"),
        (chat("x" * 9000), r"9012 tokens.*8192"),
        (chat("x" * 900_000), r"at least \d+ tokens.*8192"),
        (chat(messages=[{"role": "user", "content": "a", "name": "nobody"}]), "Nobody may speak"),
    ],
    ids=["field", "long", "huge", "template"],
)
def test_an_invalid_request_is_a_400_even_when_streamed(stack, body, message, stream):
    with pytest.raises(openai.BadRequestError, match=message):
        stack.openai.chat.completions.create(**body, stream=stream)


def test_an_engine_error_is_an_error_event_and_is_not_retried(stack):
    received = []
    with pytest.raises(openai.APIError, match="boom"):
        received.extend(stack.openai.chat.completions.create(**chat("ab", {"raise": "boom"}), stream=True))
    assert "".join(chunk.choices[0].delta.content for chunk in received) == "ab"
    with pytest.raises(openai.InternalServerError, match="boom"):
        stack.openai.with_options(max_retries=2).chat.completions.create(**chat({"raise": "boom"}))
    assert stack.jobs()[1]["id"] == received[0].id


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_cancels_the_call_but_not_a_submitted_job(new_stack, gate, stream):
    stack = new_stack(api_key="secret").start()
    submitted = stack.submit(chat("a", {"wait": gate}, "b"))
    stack.wait_for_text(submitted)
    body = json.dumps(chat("a", {"wait": gate}, stream=stream))
    head = (
        f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer secret\r\nContent-Length: {len(body)}"
    )
    with socket.create_connection(("127.0.0.1", stack.port)) as caller:
        caller.sendall(f"{head}\r\n\r\n{body}".encode())
        called = until(lambda: [job["id"] for job in stack.jobs() if job["id"] != submitted])[0]
        stack.wait_for_text(called)
    assert stack.ended(called)["status"] == "cancelled"
    gate.touch()
    assert content(stack.ended(submitted)) == "ab"


def test_a_caller_with_an_idempotency_key_can_come_back_for_the_answer(stack, gate):
    body = chat("a", {"wait": gate}, "b", stream=True, extra_headers={"Idempotency-Key": "come back"})
    with stack.openai.chat.completions.create(**body) as chunks:
        job_id = next(chunks).id
    assert stack.job(job_id, wait=0.3)["status"] == "running"
    gate.touch()
    chunks = list(stack.openai.chat.completions.create(**body))
    assert (chunks[0].id, "".join(chunk.choices[0].delta.content or "" for chunk in chunks)) == (job_id, "ab")


def test_streams_pass_through_nginx_and_outlast_its_read_timeout(new_stack, tmp_path, gate):
    loaded = tmp_path / "loaded"
    stack = new_stack({"scripted": {"source": loaded, "engine": "scripted:load"}}).start(wait_for="/health")
    # The timeout is shortened from 60 s.
    with nginx(tmp_path, f"location / {{ proxy_pass {stack.url}; proxy_read_timeout 25; }}") as url:
        proxy = httpx.Client(base_url=url, timeout=60)
        body = chat("a", {"wait": gate}, "b", stream=True)
        with proxy.stream("POST", "/v1/chat/completions", json=body) as response:
            lines = response.iter_lines()
            assert next(lines).startswith(":")
            loaded.touch()
            events = parse_events(lines)
            assert [next(events)["data"]["choices"][0]["delta"]["content"] for _ in range(2)] == ["", "a"]
            gate.touch()
            assert list(events)[-1]["data"] == "[DONE]"
