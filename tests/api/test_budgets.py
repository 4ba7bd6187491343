"""What one caller can make the gateway or a worker hold."""

import asyncio
import resource
import socket
from contextlib import ExitStack, suppress

import pytest
from starlette.requests import Request

from harness import Stack, content
from inferq_api.http import bodies
from inferq_shared.errors import InferqError
from scripted import chat


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    """Each process may take 512 MB more than it started with."""
    stack = Stack(tmp_path_factory.mktemp("capped"), api_key="first")
    try:
        stack.start().run(chat("warm"))
        for process in stack.children("inferq_"):
            process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + 2**29,) * 2)
        yield stack
    finally:
        stack.stop()
    assert "Restarting" not in stack.log.read_text()


def test_a_body_of_millions_of_parts_is_refused_unparsed(capped):
    for part in (b"[],", b"0,"):
        response = capped.http.post("/v1/chat/completions", content=b'{"messages": [' + part * 2_100_000 + b"0]}")
        assert (response.status_code, "too many parts" in response.text) == (413, True)


def test_answers_too_long_for_a_result_are_refused_at_once_if_that_is_certain_and_else_when_they_get_there(capped):
    body = chat({"random": 400}, n=128, logprobs=True, top_logprobs=20, max_tokens=400)
    refusal = capped.http.post("/v1/jobs", json={"kind": "chat", "request": {**body, "ignore_eos": True}})
    assert (refusal.status_code, "larger than 16 MB" in refusal.text) == (413, True)
    assert capped.run(body)["error"] == refusal.json()["error"]
    assert len(capped.run({**body, "max_tokens": 40})["result"]["choices"]) == 128


def test_a_list_of_large_results_is_whole(capped):
    job_ids = [capped.run(chat({"random": 20 * n}, logprobs=True, top_logprobs=20))["id"] for n in range(3)]
    listed = capped.http.get("/v1/jobs", params={"limit": 3}).json()
    assert listed["data"] == [capped.job(job_id) for job_id in reversed(job_ids)]
    assert (listed["last_id"], listed["has_more"]) == (job_ids[0], True)


def test_connections_that_stall_in_large_bodies_hold_up_no_other_request(capped):
    head = b"POST /v1/jobs HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer first\r\nContent-Length: 32000000\r\n\r\n"
    second, taken = capped.as_key("second"), 0
    with ExitStack() as connections:
        for _ in range(24):
            connection = connections.enter_context(socket.create_connection(("127.0.0.1", capped.port), timeout=1))
            connection.settimeout(5 if taken < 2 else 0.1)
            with suppress(TimeoutError):
                connection.sendall(head + b" " * 30_000_000)
                taken += 1
        assert (taken, content(capped.run(chat("small")))) == (2, "small")
        assert content(second.run(chat("large", metadata={"padding": "x" * 2**20}))) == "large"


def test_a_body_that_stalls_or_trickles_times_out(monkeypatch):
    async def trickle():
        await asyncio.sleep(0.02)
        return {"type": "http.request", "body": b" ", "more_body": True}

    monkeypatch.setattr(bodies, "_STALL_S", 0.1)
    route = bodies.JsonRoute("/", lambda: None)
    for receive in (trickle, lambda: asyncio.sleep(60)):
        with pytest.raises(InferqError, match="stopped arriving"):
            asyncio.run(Request({"type": "http"}, route._bounded(receive)).body())
