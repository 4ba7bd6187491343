import signal

import psutil
import pytest

from harness import SCRIPTED, content, line, text_of, until
from scripted import chat


def test_a_killed_worker_loses_no_job_and_no_finished_line_runs_again(new_stack, gate):
    # A slot for every job, so that the early line runs in whatever order they reach the engine.
    stack = new_stack({"scripted": {**SCRIPTED["scripted"], "slots": 8}}, lease_s=2).start()
    body = chat("ab", {"wait": gate}, "cd")
    job_id = stack.submit(body)
    batch_id = stack.start_batch([line("early", chat("abcd")), *(line(n, body) for n in range(6))])
    (finished,) = until(lambda: stack.jobs(batch_id=batch_id, status="succeeded"))
    with stack.subscribe(job_id) as events:
        seen = [next(events) for _ in range(3)]
        stack.children("inferq_worker")[0].kill()
        gate.touch()
        seen += events
    assert (text_of(seen), seen[-1]["data"]["attempts"]) == ("abcd", 2)
    assert list(stack.answers_of(stack.ended_batch(batch_id)).values()) == ["abcd"] * 7
    assert stack.job(finished["id"]) == finished


def test_a_worker_paused_past_its_lease_cannot_overwrite_the_result(new_stack, redis_server, tmp_path):
    shared = {"redis_url": redis_server.url, "database_url": f"sqlite:///{tmp_path}/shared.db", "lease_s": 2}
    gateway = new_stack({}, ["api"], **shared).start(wait_for="/health")
    first = new_stack(
        {"scripted": {**SCRIPTED["scripted"], "engine": "stubborn:load"}}, ["worker", "scripted"], **shared
    )
    first.start(wait_for=None)
    until(lambda: gateway.answers("/ready"))
    job_id = gateway.submit(chat("a", {"wait": "gate"}, {"random": 12}))
    gateway.wait_for_text(job_id)
    # Paused while it holds SQLite's write lock, it would stop every writer. Try again if so.
    (worker,) = first.children("inferq_worker")
    while worker.send_signal(signal.SIGSTOP) or gateway.http.post("/v1/jobs/none/cancel").status_code != 404:
        worker.send_signal(signal.SIGCONT)
    # Each worker looks for the gate in its own folder, so the second holds the job while the first finishes it.
    second = new_stack(command=["worker", "scripted"], **shared).start(wait_for=None)
    until(lambda: gateway.job(job_id)["attempts"] == 2)
    (first.folder / "gate").touch()
    worker.send_signal(signal.SIGCONT)
    until((first.folder / "stored").exists)
    assert (gateway.job(job_id)["status"], job_id in first.log.read_text()) == ("running", False)
    (second.folder / "gate").touch()
    job = gateway.ended(job_id)
    second.stop()
    assert content(gateway.run(chat("awake"))) == "awake"
    assert (gateway.job(job_id), job["attempts"]) == (job, 2)
    assert text_of(gateway.events(job_id)) == content(job)


def test_a_job_that_outlasts_its_lease_runs_once(new_stack, gate):
    stack = new_stack(lease_s=2).start()
    job_id = stack.submit(chat({"wait": gate}, "done"))
    assert stack.job(job_id, wait=7)["status"] == "running"
    gate.touch()
    assert (content(job := stack.ended(job_id)), job["attempts"]) == ("done", 1)


def test_jobs_survive_redis_dying_and_coming_back_empty(new_stack, redis_server, gate):
    stack = new_stack(redis_url=redis_server.url).start()
    old = stack.submit(chat("expired"))
    old_id = stack.events(old)[3]["id"]
    job_ids = [stack.submit(chat("a", {"wait": gate}, "b")) for _ in range(40)]
    batch_id = stack.start_batch([line(n, chat("line")) for n in range(20)])
    with stack.subscribe(job_ids[0]) as events:
        seen = [next(events) for _ in range(3)]
        redis_server.kill()
        job_ids.append(stack.submit(chat("ab")))
        assert stack.http.get("/ready").status_code == 503
        gate.touch()
        seen += events
    assert text_of(seen) == "ab"
    redis_server.start()
    assert [(content(job), job["attempts"]) for job in map(stack.ended, job_ids)] == [("ab", 1)] * 41
    assert stack.ended_batch(batch_id).request_counts.completed == 20
    assert (text_of(stack.events(old)), text_of(stack.events(old, old_id))) == ("expired", "pired")


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_stopping_leaves_no_process_and_a_restart_finishes_everything(new_stack, gate, how):
    stack = new_stack(lease_s=2).start()
    finished = stack.run(chat({"random": 12}))
    unfinished = stack.submit(chat("a", {"wait": gate}, "b"))
    batch_id = stack.start_batch([line(n, chat({"wait": gate}, "x")) for n in range(20)])
    stack.wait_for_text(unfinished)
    children = stack.children()
    stack.process.send_signal(how)
    assert stack.process.wait(30) == (-how if how == signal.SIGKILL else 0)
    until(lambda: not any(map(_alive, children)), timeout_s=10)
    gate.touch()
    stack.start()
    assert stack.job(finished["id"]) == finished
    assert content(stack.ended(unfinished)) == "ab"
    assert stack.ended_batch(batch_id).request_counts.completed == 20
    assert content(stack.run(chat({"random": 12}))) != content(finished)
    assert "Traceback" not in stack.log.read_text()


def test_a_gateway_killed_while_reading_a_batch_adds_each_line_once(new_stack):
    stack = new_stack().start()
    batch_id = stack.start_batch([line(n, {"model": "other", "messages": []}) for n in range(20_000)])
    until(lambda: stack.batch(batch_id).request_counts.total)
    stack.children("inferq_api")[0].kill()
    until(lambda: stack.answers("/health"))
    records = stack.records(stack.ended_batch(batch_id).error_file_id)
    assert [record["custom_id"] for record in records] == [str(n) for n in range(20_000)]


def _alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
