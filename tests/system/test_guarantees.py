import itertools
import signal
import socket

import openai
import pytest

import chaos
from harness import content, line, text_of, until
from inferq_shared.redis.broker import TASK_NAME, make_celery, queue_of
from inferq_shared.store.suspects import MAX_SOLO_CRASHES
from scripted import chat, script


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_no_job_is_lost_or_ended_twice_through_faults_of_every_kind(request, tmp_path, database):
    postgres = request.getfixturevalue("postgres") if database == "postgresql" else None
    faults = 13 if postgres else 14
    report = chaos.run(tmp_path, job_count=420, fault_count=faults, seed=1, postgres=postgres)
    assert (report["accepted"], len(report["faults"])) == (420, faults)
    assert report["ran_again"]


def test_a_stream_survives_two_workers_with_nothing_repeated(new_stack, gate, tmp_path):
    stack, later = new_stack(lease_s=1).start(), tmp_path / "later"
    body = chat({"random": 3}, "é", {"wait": gate}, {"random": 3}, {"wait": later}, {"random": 3}, n=2, seed=5)
    chunks = stack.openai.chat.completions.create(**body, stream=True, logprobs=True)
    texts = ["", ""]

    def read_until(length):
        while min(map(len, texts)) < length:
            chunk = next(chunks)
            texts[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
        return chunk.id

    job_id = read_until(4)
    with stack.subscribe(job_id) as events:
        early = [next(events) for _ in range(4)]
    stack.kill("inferq_worker")
    gate.touch()
    read_until(7)
    stack.kill("inferq_worker")
    later.touch()
    read_until(10)
    assert {chunk.choices[0].finish_reason for chunk in chunks} - {None} == {"stop"}
    job = stack.ended(job_id)
    assert (job["attempts"], [choice["message"]["content"] for choice in job["result"]["choices"]]) == (3, texts)
    assert "restart" not in [event["event"] for event in stack.events(job_id, early[-1]["id"])]


def test_a_seeded_answer_is_the_same_with_or_without_a_takeover(new_stack, gate):
    stack = new_stack(lease_s=1, reuse_answers_s=0).start()
    body = chat({"slow": 0.02}, {"random": 40}, seed=5)
    job_id = stack.submit(body)
    stack.wait_for_text(job_id)
    stack.kill("inferq_worker")
    assert (content(job := stack.ended(job_id)), job["attempts"]) == (content(stack.run(body)), 2)


def test_with_its_tokens_gone_too_a_stream_restarts_and_is_never_spliced(new_stack, redis_server, gate):
    stack = new_stack(lease_s=1, redis_url=redis_server.url).start()
    # With the key, the job outlives the OpenAI stream that the restart ends.
    body = chat({"random": 9}, {"wait": gate}, "z", extra_headers={"Idempotency-Key": "spliced"})
    chunks = stack.openai.chat.completions.create(**body, stream=True)
    job_id = [next(chunks) for _ in range(10)][-1].id
    with stack.subscribe(job_id) as events:
        before = list(itertools.islice((event for event in events if event["event"] == "delta"), 9))
        redis_server.client.flushall()
        stack.kill("inferq_worker")
        next(event for event in events if event["event"] == "restart")
        gate.touch()
        rest = list(events)
    with pytest.raises(openai.APIError, match="middle of this answer"):
        next(chunks)
    job = rest[-1]["data"]
    assert (text_of(rest), len(content(job)), job["attempts"]) == (content(job), 10, 2)
    assert not content(job).startswith(text_of(before))


@pytest.mark.parametrize("poison", [{"exit": 1}, {"hang": 1}], ids=["crash", "hang"])
def test_a_job_that_takes_down_its_worker_fails_and_its_neighbours_succeed(new_stack, poison):
    stack = new_stack(lease_s=1, hang_timeout_s=0.5).start()
    bodies = [chat({"slow": 0.01}, {"random": 20}), chat("ab", poison), *[chat({"random": 30})] * 2]
    batch = stack.run_batch([line(n, body) for n, body in enumerate(bodies)])
    (failure,) = stack.records(batch.error_file_id)
    assert (failure["custom_id"], failure["error"]["code"], batch.request_counts.completed) == ("1", "worker_lost", 3)
    # Two crashes make suspects, at most one more halves them, and a hang just after the start may not count.
    assert 2 <= stack.job(failure["id"])["attempts"] - MAX_SOLO_CRASHES <= 6


def test_sigterm_lets_jobs_finish_and_hands_the_rest_back(new_stack, gate, tmp_path):
    stack, later = new_stack(drain_s=3, lease_s=60).start(), tmp_path / "later"
    quick, slow = (stack.submit(chat("a", {"wait": path}, "b")) for path in (gate, later))
    stack.wait_for_text(quick)
    stack.wait_for_text(slow)
    stack.children("inferq_worker")[0].terminate()
    until(lambda: stack.http.get("/v1/workers").json()["data"][0]["state"] == "draining")
    gate.touch()
    assert stack.ended(quick)["attempts"] == 1
    until(lambda: stack.job(slow)["attempts"] == 2, timeout_s=40)
    later.touch()
    assert content(stack.ended(slow)) == "ab"
    assert "went silent" not in stack.log.read_text()


@pytest.mark.parametrize("how", ["stopped", "frozen"])
def test_while_the_database_is_away_submissions_get_a_503_and_results_wait(new_stack, postgres, gate, how):
    stack = new_stack(database_url=postgres.new_database()).start()
    job_id = stack.submit(chat("a", {"wait": gate}, "b"))
    stack.wait_for_text(job_id)
    frozen = postgres.processes() if how == "frozen" else []
    try:
        for process in frozen:
            process.send_signal(signal.SIGSTOP)
        if not frozen:
            postgres.crash()
        gate.touch()
        response = stack.http.post("/v1/jobs", json={"kind": "chat", "request": chat("x")})
    finally:
        for process in frozen:
            process.resume()
        if not frozen:
            postgres.start()
    assert (response.status_code, response.json()["error"]["code"]) == (503, "unavailable")
    assert response.headers["retry-after"]
    until(lambda: stack.answers("/ready"))
    assert content(stack.ended(job_id)) == "ab"


def test_redis_holds_nothing_of_a_backlog_or_of_ended_jobs(new_stack, redis_server, gate):
    def only_bindings():
        return all(key.startswith(b"_kombu.binding") for key in redis_server.client.scan_iter())

    models = {"scripted": {"source": gate, "engine": "scripted:load"}}
    stack = new_stack(models, redis_url=redis_server.url).start(wait_for="/health")
    last = [stack.submit(chat("x")) for _ in range(300)][-1]
    assert (stack.job(last, wait=1.5)["position"], only_bindings()) == (300, True)
    gate.touch()
    assert content(stack.ended(last)) == "x"
    for _ in range(20):
        with stack.openai.chat.completions.create(**chat({"slow": 0.001}, {"random": 5000}), stream=True) as chunks:
            next(chunks), next(chunks)
    until(only_bindings, timeout_s=30)
    assert not stack.jobs(status="queued")


def test_old_results_are_pruned_only_when_asked(new_stack, gate):
    stack = new_stack(keep_results_s=1).start()
    running = stack.submit(chat({"wait": gate}))
    stack.run(chat("old"))
    stack.start_batch([line(1, chat("old"))])
    until(lambda: not stack.openai.files.list().data)
    assert ([job["id"] for job in stack.jobs()], stack.openai.batches.list().data) == ([running], [])


def test_a_stalled_subscriber_holds_up_neither_the_job_nor_other_readers(stack, gate):
    job_id = stack.submit(chat("a", {"wait": gate}, {"random": 600}, n=4, logprobs=True, top_logprobs=20))
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.connect(("127.0.0.1", stack.port))
        stalled.sendall(f"GET /v1/jobs/{job_id}/events HTTP/1.0\r\nHost: localhost\r\n\r\n".encode())
        stalled.recv(1, socket.MSG_PEEK)
        gate.touch()
        events = stack.events(job_id)
        assert len(text_of(events)) == 4 * 601
        assert stalled.makefile("rb").read().count(b"event: delta") == 4 * 601


def test_a_worker_refuses_a_pickled_message(new_stack, redis_server):
    stack = new_stack(redis_url=redis_server.url).start()
    queue = queue_of(stack.http.get("/v1/workers").json()["data"][0]["id"])
    make_celery(redis_server.url).send_task(TASK_NAME, ["job_0"], queue=queue, serializer="pickle")
    until(lambda: "Refusing to deserialize" in stack.log.read_text())
    assert content(stack.run(chat("next"))) == "next"


def test_a_completions_offsets_go_on_after_a_takeover(new_stack):
    stack = new_stack().start()
    prompt = script("abc", {"slow": 0.02}, {"random": 40}) + "<|answer|>"
    job_id = stack.submit({"prompt": prompt, "logprobs": 0}, "completion")
    stack.wait_for_text(job_id)
    stack.kill("inferq_worker")
    job = stack.ended(job_id)
    assert (job["attempts"], job["result"]["choices"][0]["logprobs"]["text_offset"]) == (2, list(range(43)))
