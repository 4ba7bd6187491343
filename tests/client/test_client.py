"""The Python client and the examples, against real processes."""

import base64
import itertools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from harness import Stack, environment, free_port
from inferq import Client, InferqError
from inferq.prompts import request_body
from inferq_shared.limits import MAX_IMAGE_BYTES
from scripted import chat, script

EXAMPLES = Path(__file__).parents[2] / "examples"
PRINTED = {"ask.py": "ok\n", "stream.py": "ok\n[succeeded]\n", "label.py": "tive\tIt broke within a day.\n"}


@pytest.fixture
def client(stack):
    with Client(stack.url) as client:
        yield client


@pytest.fixture(scope="module")
def breakable(tmp_path_factory):
    stack = Stack(tmp_path_factory.mktemp("breakable"), lease_s=1, max_unfinished_jobs=2)
    try:
        yield stack.start()
    finally:
        stack.stop()


@pytest.fixture
def lossy_proxy(stack):
    """Passes every POST on, and hangs up on the first instead of answering. Gives its URL and the jobs' ids."""
    job_ids = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            answer = stack.http.post(self.path, content=body, headers=dict(self.headers))
            job_ids.append(answer.json()["id"])
            if len(job_ids) > 1:
                self.send_response_only(answer.status_code)
                self.end_headers()
                self.wfile.write(answer.content)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", job_ids
        server.shutdown()


def tagged(stack, tag):
    return [job for job in stack.jobs() if job["metadata"] == {"tag": tag}]


def test_a_job_carries_its_options_and_reads_back_as_the_api_shows_it(stack, client):
    job = client.run(script("abcdef"), max_tokens=3, priority=1, timeout_s=60, metadata={"row": 7})
    assert (job.text, job.priority, job.timeout_s, job.metadata) == ("abc", 1, 60, {"row": 7})
    assert client.get(job.id).to_json() == stack.job(job.id)


def test_a_prompt_may_be_text_a_whole_body_or_a_completion(client):
    assert client.run("Hello", system=script("from the system")).text == "from the system"
    assert client.run(chat("abcd", max_tokens=2), max_tokens=3).text == "ab"
    assert client.run(script("more") + "<|answer|>", kind="completion").text == "more"


def test_a_path_in_a_prompt_is_sent_as_an_image(client, tmp_path):
    (photo := tmp_path / "photo.jpg").write_bytes(b"pixels")
    image, text = request_body([photo, "What?"], "chat", None, {})["messages"][0]["content"]
    assert image["image_url"]["url"] == f"data:image/jpeg;base64,{base64.b64encode(b'pixels').decode()}"
    assert text == {"type": "text", "text": "What?"}
    with pytest.raises(InferqError, match="No model takes vision jobs"):
        client.submit([photo, "What?"])
    photo.write_bytes(bytes(MAX_IMAGE_BYTES + 1))
    with pytest.raises(InferqError, match=r"photo\.jpg is larger than 20 MB"):
        client.submit(photo)


def test_the_text_of_a_job_that_has_not_succeeded_raises_the_reason(client, gate):
    waiting = client.wait(client.submit(script({"wait": gate})), wait_s=0.05)
    cancelled, failed = client.cancel(waiting), client.run("x" * 9000)
    for job, code in [(waiting, "conflict"), (cancelled, "cancelled"), (failed, "context_length_exceeded")]:
        with pytest.raises(InferqError) as raised:
            print(job.text)
        assert raised.value.code == code


def test_a_stream_gives_the_first_choice_piece_by_piece_and_ends_with_the_job(client):
    events = list(client.stream(client.submit(script("a\u2028é\r\n", {"random": 9}), n=2)))
    assert "".join(event.content for event in events) == events[-1].text == events[-1].job.text
    assert [event.job for event in events[:-1]] == [None] * (len(events) - 1)


def test_a_stream_of_a_deleted_job_raises(stack, client, gate):
    job = client.submit(script("a", {"wait": gate}))
    events = client.stream(job)
    next(events)
    stack.http.delete(f"/v1/jobs/{job.id}")
    with pytest.raises(InferqError, match="There is no job"):
        list(events)


def test_map_keeps_the_order_and_a_bad_input_loses_no_other(client, tmp_path):
    bad = ["x" * 9000, chat("hot", temperature=9), tmp_path / "missing.png", None, {"messages": {1}}]
    prompts = [script({"slow": 0.01}, "the slowest"), *bad, *(script(str(n)) for n in range(110))]
    jobs = list(client.map(prompts, ahead=32))
    codes = ["context_length_exceeded", "invalid_request", "invalid_image", "invalid_request", "invalid_json"]
    assert [job.error["code"] for job in jobs[1:6]] == codes
    assert [job.text for job in jobs if not job.error] == ["the slowest", *map(str, range(110))]
    # More than a page of them.
    assert [job.id for job in client.jobs(status="succeeded", limit=110)] == [job.id for job in jobs[:5:-1]]


def test_map_reads_only_as_far_ahead_as_asked_and_cancels_what_is_left(stack, client, gate):
    prompts = itertools.chain([script("first")], itertools.repeat(script({"wait": gate})))
    jobs = client.map(prompts, ahead=5, metadata={"tag": "endless"})
    assert next(jobs).text == "first"
    jobs.close()
    assert [job["status"] for job in tagged(stack, "endless")] == ["cancelled"] * 4 + ["succeeded"]


def test_a_map_with_a_key_is_picked_up_where_it_was_left(stack, client, gate):
    prompts = [script("a"), script({"wait": gate}, "b"), script("c")]
    options = {"idempotency_key": "ночь", "metadata": {"tag": "resumed"}}
    jobs = client.map(prompts, ahead=2, **options)
    next(jobs)
    jobs.close()
    gate.touch()
    assert [job.text for job in client.map(prompts, **options)] == ["a", "b", "c"]
    assert len(tagged(stack, "resumed")) == 3


def test_models_and_workers_are_listed(client):
    assert [(model["id"], model["state"]) for model in client.models()] == [("scripted", "ready")]
    assert [worker["model"] for worker in client.workers()] == ["scripted"]


def test_a_submission_whose_answer_is_lost_is_repeated_and_makes_one_job(lossy_proxy):
    url, job_ids = lossy_proxy
    job = Client(url).submit("Hello")
    assert job_ids == [job.id, job.id]


def test_a_gateway_that_was_never_there_is_not_waited_for():
    with pytest.raises(InferqError, match=r"Cannot reach .* Is inferq up"):
        next(Client(f"127.0.0.1:{free_port()}", patience_s=10**6).map(["Hello"]))


def test_a_full_queue_is_waited_for_while_patience_lasts(breakable, gate):
    client = Client(breakable.url)
    for _ in range(2):
        client.submit(script({"wait": gate}))
    with pytest.raises(InferqError, match="at most 2 unfinished"):
        Client(breakable.url, patience_s=0.05).submit("Hello")
    gate.touch()
    assert client.run("Hello").text == "ok"


def test_a_stream_a_wait_and_a_submission_outlast_the_gateway(breakable, gate):
    client = Client(breakable.url)
    job = client.submit(script("ab", {"wait": gate}, "cd"))
    events = client.stream(job)
    assert next(event.text for event in events if event.content) == "a"
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(client.wait, job)
        breakable.children("inferq_api")[0].kill()
        gate.touch()
        running = pool.submit(client.run, "Hello")
        assert "".join(event.content for event in events) == "bcd"
        assert (waiting.result().text, running.result().text) == ("abcd", "ok")


def test_a_restart_empties_the_text_so_that_no_answer_is_spliced(breakable, gate):
    client = Client(breakable.url)
    events = client.stream(client.submit(script({"random": 9}, {"wait": gate}, "z")))
    next(event for event in events if len(event.text) == 9)
    for child in (*breakable.children("inferq_worker"), *breakable.children("redis.sock")):
        child.kill()
    assert next(event.text for event in events if event.name == "restart") == ""
    gate.touch()
    *_, last = events
    assert (last.text, len(last.text)) == (last.job.text, 10)


@pytest.mark.parametrize("name", PRINTED)
def test_an_example_runs(stack, tmp_path, name):
    variables = environment(INFERQ_URL=stack.url)
    printed = subprocess.check_output([sys.executable, EXAMPLES / name], cwd=tmp_path, env=variables, text=True)
    assert PRINTED[name] in printed
