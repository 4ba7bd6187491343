"""Work that cannot run waits, says why, and can be moved or cancelled."""

import json
import subprocess

import openai
import pytest

from harness import INFERQ, SCRIPTED, Stack, content, environment, inferq, jsonl, line, until
from inferq_shared.settings import Settings
from inferq_shared.store import batches
from inferq_shared.store.database import open_database
from scripted import chat, script

MODEL = SCRIPTED["scripted"]


def reason(shown):
    return (shown["waiting"] or {}).get("reason")


def test_a_backlog_waits_for_a_model_that_cannot_load_and_runs_once_it_can(new_stack, tmp_path):
    (source := tmp_path / "model").write_text("raise")
    stack = new_stack({"scripted": {**MODEL, "source": source, "engine": "fragile:load"}}).start("/health")
    job_id, batch_id = stack.submit(chat("single")), stack.start_batch([line(n, chat("line")) for n in range(30)])
    for stream in (False, True):
        with pytest.raises(openai.InternalServerError, match="bad weights"):
            stack.openai.chat.completions.create(**chat("caller"), stream=stream)
    asked = inferq("chat", "Hello", cwd=stack.folder)
    assert (asked.returncode, "bad weights" in asked.stderr) == (1, True)
    assert "bad weights" in stack.job(job_id)["waiting"]["message"]
    assert (stack.batch(batch_id).waiting["reason"], stack.batch(batch_id).request_counts.failed) == ("load_failed", 0)
    assert "bad weights" in inferq("status", cwd=stack.folder).stdout
    (tmp_path / "in.txt").write_text(script("row"))
    command = [*INFERQ, "batch", "in.txt", "-o", "out.csv", "--url", stack.url]
    with subprocess.Popen(command, cwd=tmp_path, env=environment(), stderr=subprocess.PIPE, text=True) as run:
        shown = run.stderr.readline()
        source.write_text("")
        assert ("bad weights" in shown, run.wait()) == (True, 0)
    assert (content(stack.ended(job_id)), stack.ended_batch(batch_id).request_counts.completed) == ("single", 30)
    assert stack.openai.models.retrieve("scripted").error is None


def test_work_says_that_its_model_is_loading_or_has_no_worker(new_stack, redis_server, tmp_path, gate):
    shared = {"redis_url": redis_server.url, "database_url": f"sqlite:///{tmp_path}/shared.db"}
    models = {"scripted": {**MODEL, "source": gate}}
    gateway = new_stack(models, ["api"], **shared).start("/health")
    job_id = gateway.submit(chat("x"))
    assert reason(gateway.job(job_id)) == "no_worker"
    until(lambda: "No worker is running scripted" in gateway.log.read_text())
    new_stack(models, ["worker", "scripted"], **shared).start(wait_for=None)
    until(lambda: reason(gateway.job(job_id)) == "loading")
    gate.touch()
    assert (content(job := gateway.ended(job_id)), job["waiting"]) == ("x", None)


def test_work_for_a_renamed_model_is_named_everywhere_and_can_be_moved_or_cancelled(new_stack, tmp_path):
    never = {**MODEL, "source": tmp_path / "never"}
    old = new_stack({"old": never, "dropped": never}, api_key="admin").start("/health")
    user = old.as_key("user")
    mine, theirs, dropped = (
        who.submit(chat("x", model=m)) for who, m in [(old, "old"), (user, "old"), (user, "dropped")]
    )
    batch_id = old.start_batch([line(n, chat("y", model="old")) for n in range(40)])
    until(lambda: old.batch(batch_id).status == "in_progress")
    file_id = old.openai.files.create(file=jsonl([line(1, chat("z", model="old"))]), purpose="batch").id
    old.stop()
    # As if the stop had come before this batch was validated.
    database = open_database(Settings(data_dir=old.folder / "inferq-data"))
    unread = database.write(
        batches.create, batches.NewBatch("", file_id, "/v1/chat/completions"), None, {"old": ["chat"]}
    )
    Stack(old.folder, {"new": MODEL}, api_key="admin", port=old.port)
    old.start()
    until(lambda: "inferq jobs move old MODEL" in old.log.read_text() and old.batch(unread.id).waiting)
    assert (reason(old.job(mine)), old.batch(batch_id).waiting["reason"]) == ("no_model", "no_model")
    status = json.loads(inferq("status", "--json", cwd=old.folder).stdout)
    assert {"model": "old", "state": "missing", "queued": 43, "running": 0} in status["models"]
    assert {waiting["model"] for waiting in status["waiting"]} == {"old", "dropped"}

    assert user.http.post("/v1/jobs/move", json={"model": "old", "to": "new"}).json()["moved"] == 1
    assert (content(user.ended(theirs)), old.job(mine)["status"]) == ("x", "queued")
    assert inferq("jobs", "move", "old", "new", cwd=old.folder).stdout == "Moved 42 jobs.\n"
    assert (content(job := old.ended(mine)), job["model"]) == ("x", "new")
    assert [old.ended_batch(b).request_counts.completed for b in (batch_id, unread.id)] == [40, 1]
    assert inferq("jobs", "cancel", "--model", "dropped", cwd=old.folder).stdout == "Cancelled 1 jobs.\n"
    assert user.job(dropped)["status"] == "cancelled"


def test_an_accepted_job_or_batch_is_given_again_even_at_the_quota(new_stack, gate):
    stack = new_stack(max_unfinished_jobs=2).start()
    file_id = stack.openai.files.create(file=jsonl([line(1, chat({"wait": gate}))]), purpose="batch").id
    requests = {
        "/v1/batches": {"input_file_id": file_id, "endpoint": "/v1/chat/completions"},
        "/v1/jobs": {"kind": "chat", "request": chat({"wait": gate})},
    }

    def post(key):
        return [stack.http.post(path, json=body, headers={"Idempotency-Key": key}) for path, body in requests.items()]

    first = [response.json()["id"] for response in post("same")]
    until(lambda: len(stack.jobs(status="running")) == 2)
    assert [response.status_code for response in post("other")] == [429, 429]
    assert [response.json()["id"] for response in post("same")] == first
