"""`inferq up` outlives what a night does to its surroundings, and none of that counts against a job."""

import os
import pty
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from sqlalchemy import select

from harness import SCRIPTED, content, line, until
from inferq_shared.settings import Settings
from inferq_shared.store import schema
from inferq_shared.store.database import open_database
from scripted import chat


def crashes(stack, url=None):
    database = open_database(Settings(data_dir=stack.folder / "inferq-data", database_url=url))
    return database.read(lambda connection: set(connection.scalars(select(schema.jobs.c.crashes))))


@pytest.mark.parametrize("log", ["full disk", "closed terminal", "stalled reader"])
def test_it_carries_on_with_a_log_that_it_cannot_write(new_stack, log):
    ours, theirs = pty.openpty() if log == "closed terminal" else os.pipe()
    if log == "stalled reader":
        os.set_blocking(theirs, False)
        with suppress(BlockingIOError):
            while True:
                os.write(theirs, bytes(4096))
        os.set_blocking(theirs, True)
    with Path("/dev/full").open("wb") as full:
        stack = new_stack({"scripted": {**SCRIPTED["scripted"], "engine": "fragile:noisy"}})
        stack.start(output=full if log == "full disk" else theirs)
    if log == "closed terminal":
        os.close(ours)
    stack.kill("inferq_worker")
    assert content(stack.run(chat("on"))) == "on"
    stack.stop()
    assert stack.process.returncode == 0


def test_a_hang_up_drains_like_sigterm_and_counts_against_no_job(new_stack, gate, tmp_path):
    stack, later = new_stack(drain_s=2).start(), tmp_path / "later"
    quick, slow = (stack.submit(chat("a", {"wait": path}, "b")) for path in (gate, later))
    stack.wait_for_text(quick)
    stack.wait_for_text(slow)
    for process in (stack.process, *stack.children()):
        process.send_signal(signal.SIGHUP)
    until(lambda: stack.http.get("/v1/workers").json()["data"][0]["state"] == "draining")
    stack.process.send_signal(signal.SIGHUP)
    gate.touch()
    assert (stack.ended(quick)["attempts"], stack.process.wait(30)) == (1, 0)
    later.touch()
    stack.start(hang_up=signal.SIG_IGN).process.send_signal(signal.SIGHUP)
    assert (content(stack.ended(slow)), crashes(stack)) == ("ab", {0})
    # As under nohup.
    with pytest.raises(subprocess.TimeoutExpired):
        stack.process.wait(2)


def test_suspensions_and_a_killed_installation_count_against_no_job_and_time_none_out(new_stack, postgres, gate):
    stack = new_stack(lease_s=1, database_url=(url := postgres.new_database())).start()
    job_id = stack.submit(chat("a", {"wait": gate}, "b"), timeout_s=5)
    stack.wait_for_text(job_id)
    (worker,) = stack.children("inferq_worker")
    everything = [psutil.Process(stack.process.pid), *stack.children()]
    for process in everything:
        process.suspend()
    time.sleep(6)
    for process in everything:
        process.resume()
    assert stack.job(job_id, wait=0.5)["status"] == "running"
    stack.http.post(f"/v1/jobs/{job_id}/cancel")

    job_id = stack.submit(chat("a", {"wait": gate}, "b"))
    for attempt in range(1, 5):
        until(lambda: stack.job(job_id)["attempts"] == attempt)  # noqa: B023
        worker.suspend()
        until(lambda: stack.job(job_id)["status"] == "queued")
        worker.resume()
    until(lambda: stack.job(job_id)["attempts"] == 5)
    stack.process.kill()
    stack.process.wait()
    until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    gate.touch()
    assert (content(stack.start().ended(job_id)), crashes(stack, url)) == ("ab", {0})


@pytest.mark.parametrize("victim", ["inferq_worker", "redis.sock"])
def test_it_recovers_from_a_cleaned_temporary_folder(new_stack, victim):
    stack = new_stack()
    with tempfile.TemporaryDirectory() as folder:
        stack.variables["TMPDIR"] = folder
        stack.start()
        stack.kill(victim)
        for path in Path(folder).iterdir():
            shutil.rmtree(path)
        assert content(stack.run(chat("again"))) == "again"
        stack.stop()


def test_after_two_crashes_the_suspects_still_run_side_by_side(new_stack, gate):
    stack = new_stack().start()
    batch_id = stack.start_batch([line(n, chat({"wait": gate.with_name(str(n))}, "x")) for n in range(8)])
    for attempt in (1, 2, 3):
        until(lambda: [job["attempts"] for job in stack.jobs(status="running")] == [attempt] * 8)  # noqa: B023
        if attempt < 3:
            stack.kill("inferq_worker")
    assert content(stack.run(chat("urgent"), priority=0)) == "urgent"
    # Four run at once, so three that never end cannot hold up the other five.
    for n in range(3, 8):
        gate.with_name(str(n)).touch()
    until(lambda: stack.batch(batch_id).request_counts.completed == 5)
    for n in range(3):
        gate.with_name(str(n)).touch()
    assert stack.ended_batch(batch_id).request_counts.completed == 8
