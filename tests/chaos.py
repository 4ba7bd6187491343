"""Submits jobs to real processes while breaking them, then checks that every accepted job ended, once and rightly.

The suite runs it briefly. At length: python tests/chaos.py --jobs 10000 --faults 100 [--postgres]
"""

import argparse
import json
import os
import random
import resource
import shutil
import signal
import sqlite3
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import httpx
import psutil

from harness import SCRIPTED, Stack, content, jsonl, line, text_of, until
from scripted import chat
from services import Postgres, RedisServer

LEASE_S = 2


class Faults:
    """Each breaks something, and mends what inferq is not meant to mend itself."""

    def __init__(self, stack, redis, postgres, rng):
        self._stack, self._redis, self._postgres, self._rng = stack, redis, postgres, rng

    def names(self):
        # The file size limit that stands in for a full disk would end PostgreSQL, which database_away does.
        skipped = ("_", "names", "full_disk") if self._postgres else ("_", "names")
        return [name for name in vars(Faults) if not name.startswith(skipped)]

    def kill_worker(self):
        self._one("inferq_worker").kill()

    def stop_worker(self):
        self._one("inferq_worker").terminate()

    def kill_gateway(self):
        self._one("inferq_api").kill()

    def kill_everything(self):
        children = self._stack.children()
        self._stack.process.kill()
        self._stack.process.wait()
        until(lambda: not any(map(_alive, children)))
        self._stack.start(wait_for=None)

    def pause_worker(self):
        self._freeze(self._one("inferq_worker"), LEASE_S + 2)

    def kill_redis(self):
        self._redis.kill()
        time.sleep(self._rng.random())
        self._redis.start()

    def empty_redis(self):
        self._redis.client.flushall()

    def freeze_redis(self):
        self._freeze(psutil.Process(self._redis.process.pid), self._rng.uniform(1, 4))

    def database_away(self):
        seconds = self._rng.uniform(1, 6)
        if self._postgres:
            self._postgres.crash()
            time.sleep(seconds)
            self._postgres.start()
            return
        with closing(sqlite3.connect(self._stack.folder / "inferq-data/inferq.db", timeout=60)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            time.sleep(seconds)

    def full_disk(self):
        children = self._stack.children("inferq_")
        for limit, seconds in [(0, self._rng.uniform(0.5, 3)), (resource.RLIM_INFINITY, 0)]:
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.rlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
            time.sleep(seconds)

    def fail_loads(self):
        (source := self._stack.folder / "model").write_text("raise")
        for worker in self._stack.children("inferq_worker"):
            worker.kill()
        until(lambda: _insist(self._stack, "GET", "/v1/models/scripted").json()["error"])
        source.write_text("")

    def hang_up(self):
        self._stack.process.send_signal(signal.SIGHUP)
        assert self._stack.process.wait(60) == 0
        self._stack.start(wait_for=None)

    def clean_temp_folder(self):
        for path in Path(self._stack.variables["TMPDIR"]).iterdir():
            shutil.rmtree(path, ignore_errors=True)
        self.kill_worker()

    def lose_log(self):
        """Until the next start, every process writes to a pipe that has no reader."""
        self._stack.stop()
        reader, writer = os.pipe()
        os.close(reader)
        self._stack.start(output=writer)
        os.close(writer)
        self.kill_worker()

    def _one(self, word):
        return self._rng.choice(until(lambda: self._stack.children(word)))

    def _freeze(self, process, seconds):
        process.suspend()
        time.sleep(seconds)
        process.resume()


def _alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _insist(stack, method, path, **options):
    """As a careful client would: try again until the gateway gives a verdict."""

    def attempt():
        with suppress(httpx.TransportError):
            response = stack.http.request(method, path, **options)
            if response.status_code != 503:
                return response.raise_for_status()
        time.sleep(0.2)
        return None

    return until(attempt, timeout_s=600)


def _body(n):
    return chat(f"{n}:", {"slow": 0.01}, {"random": 40})


def _submit(stack, n):
    body, key = {"kind": "chat", "request": _body(n)}, {"Idempotency-Key": str(n)}
    return _insist(stack, "POST", "/v1/jobs", json=body, headers=key).json()["id"]


def _submit_batch(stack, numbers):
    upload = {"file": ("in", jsonl(line(n, _body(n)) for n in numbers))}
    file_id = _insist(stack, "POST", "/v1/files", data={"purpose": "batch"}, files=upload).json()["id"]
    new = {"input_file_id": file_id, "endpoint": "/v1/chat/completions"}
    return _insist(stack, "POST", "/v1/batches", json=new).json()["id"]


def _follow(stack, job_id):
    """The text that a subscriber who reconnects is left with, the job it was told of, and its restarts."""
    events, restarts = [], 0
    while not events or events[-1]["event"] != "done":
        with suppress(httpx.HTTPError), stack.subscribe(job_id, events[-1]["id"] if events else None) as received:
            for event in received:
                restarts += event["event"] == "restart"
                events = [event] if event["event"] == "restart" else events + [event] * ("id" in event)
        time.sleep(0.1)
    return text_of(events), events[-1]["data"], restarts


def _all_jobs(stack):
    jobs, after = [], {}
    while page := _insist(stack, "GET", "/v1/jobs", params={"limit": 1000, **after}).json()["data"]:
        jobs, after = jobs + page, {"after": page[-1]["id"]}
    return {job["id"]: job for job in jobs}


def _check(stack, singles, batches, streams):
    def unfinished():
        time.sleep(0.5)
        listed = _insist(stack, "GET", "/v1/batches", params={"limit": 1000}).json()["data"]
        waiting = (
            _insist(stack, "GET", "/v1/jobs", params={"status": s}).json()["data"] for s in ("queued", "running")
        )
        return any(batch["status"] != "completed" for batch in listed) or any(waiting)

    until(lambda: not unfinished() and not unfinished(), timeout_s=600)
    jobs = _all_jobs(stack)
    answers = {n: content(jobs[job_id]) for n, job_id in singles.items()}
    for batch_id, numbers in batches.items():
        batch = stack.batch(batch_id)
        assert batch.request_counts.to_dict() == {"total": len(numbers), "completed": len(numbers), "failed": 0}
        answers |= {int(n): text for n, text in stack.answers_of(batch).items()}
    assert all(text.startswith(f"{n}:") and len(text) == len(f"{n}:") + 40 for n, text in answers.items())
    assert sum(not job["batch_id"] for job in jobs.values()) == len(singles)
    # This counter rises in the transaction that ends a job, so a job that ended twice would show in it.
    ended = [
        text.split()[-1] for text in stack.http.get("/metrics").text.splitlines() if text.startswith("inferq_jobs_t")
    ]
    assert sum(map(float, ended)) == len(jobs)
    for text, job, _ in streams:
        assert (text, job) == (content(job), jobs[job["id"]])
    return {
        "accepted": len(answers),
        "ran_again": sum(job["attempts"] > 1 for job in jobs.values()),
        "streams": len(streams),
        "streams_taken_over": sum(job["attempts"] > 1 and not restarts for _, job, restarts in streams),
        "streams_restarted": sum(restarts > 0 for _, _, restarts in streams),
    }


def run(folder, job_count, fault_count, seed, postgres=None):
    rng = random.Random(seed)
    with ExitStack() as cleanup:
        redis = RedisServer(folder).start()
        cleanup.callback(redis.kill)
        database = {"database_url": postgres.new_database()} if postgres else {}
        models = {"scripted": {**SCRIPTED["scripted"], "slots": 16, "replicas": 2}}
        models["scripted"] |= {"engine": "fragile:load", "source": folder / "stack/model"}
        stack = Stack(folder / "stack", models, redis_url=redis.url, lease_s=LEASE_S, **database)
        cleanup.callback(stack.stop)
        (stack.folder / "model").touch()
        stack.variables["TMPDIR"] = cleanup.enter_context(tempfile.TemporaryDirectory())
        faults = Faults(stack.start(), redis, postgres, rng)
        kinds = faults.names()
        plan = [name for _ in range(fault_count) for name in rng.sample(kinds, len(kinds))][:fault_count]
        singles, batches, streams = {}, {}, []
        pool, readers = ThreadPoolExecutor(8), ThreadPoolExecutor(64)
        for index, name in enumerate(plan):
            numbers = range(job_count * index // fault_count, job_count * (index + 1) // fault_count)
            first, during, lines = numbers[::4], numbers[1::4], [*numbers[2::4], *numbers[3::4]]
            until(lambda: stack.answers("/ready"))
            singles |= zip(first, pool.map(lambda n: _submit(stack, n), first), strict=True)
            streams += [readers.submit(_follow, stack, singles[n]) for n in first[-4:]]
            batch = pool.submit(_submit_batch, stack, lines)
            job_ids = pool.map(lambda n: _submit(stack, n), during)
            time.sleep(rng.uniform(0, 0.3))
            getattr(faults, name)()
            singles |= zip(during, job_ids, strict=True)
            batches[batch.result()] = lines
        report = _check(stack, singles, batches, [stream.result(600) for stream in streams])
    return {**report, "faults": Counter(plan)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--postgres", action="store_true")
    args = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="inferq-chaos-"))
    print(f"The database and the log are in {folder}.", flush=True)
    postgres = Postgres().start() if args.postgres else None
    try:
        print(json.dumps(run(folder, args.jobs, args.faults, args.seed, postgres)))
    finally:
        if postgres:
            postgres.remove()


if __name__ == "__main__":
    main()
