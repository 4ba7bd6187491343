"""Measure the queue itself. It uses the tests' scripted engine, so run it with PYTHONPATH=tests.

throughput    Jobs a second, as a batch and as single submissions.
big_batch     A 50,000-line, 200 MB file: time to accept it, and the gateway's memory and answers meanwhile.
subscribers   2,000 streams of one job.
stored_jobs   Submit, get and list, with a thousand and with a million stored jobs.
refusals      Input past each limit, with the gateway's memory capped.
overtaking    SmolLM2-135M behind a 50,000-line batch: time to a single job's first token, and to recover
              from kill -9 of the worker.
"""

import argparse
import asyncio
import json
import random
import resource
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from sqlalchemy import insert, select

import workloads
from harness import Stack, jsonl, line, until
from inferq_shared.settings import Settings
from inferq_shared.store import schema
from inferq_shared.store.database import open_database
from scripted import chat
from workloads import SMALLEST_MODEL

MODELS = {"scripted": {"source": "none", "engine": "scripted:load"}}
REAL_MODELS = {SMALLEST_MODEL: {"source": SMALLEST_MODEL}}
Report = dict[str, Any]


@contextmanager
def serve(models: dict[str, Any] = MODELS) -> Iterator[Stack]:
    with tempfile.TemporaryDirectory() as folder:
        stack = Stack(Path(folder), models)
        try:
            yield stack.start()
        finally:
            stack.stop()


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def wait_for(condition: Callable[[], object]) -> None:
    until(lambda: time.sleep(0.1) or condition(), timeout_s=600)


def peak_mb(stack: Stack, child: str = "inferq_api") -> int:
    return process_peak_mb(stack.children(child)[0].pid)


def process_peak_mb(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) // 1024


async def post_many(port: int, count: int, connections: int) -> None:
    """Bare sockets: an HTTP library here would take more of the two cores than the gateway does."""
    body = json.dumps({"kind": "chat", "request": chat("a")})
    request = f"POST /v1/jobs HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()

    async def post() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for _ in range(count // connections):
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            assert head.startswith(b"HTTP/1.1 202"), head
            await reader.readexactly(int(head.split(b"content-length: ")[1].split()[0]))
        writer.close()

    await asyncio.gather(*(post() for _ in range(connections)))


def throughput() -> Report:
    with serve() as stack:
        data = jsonl(line(n, chat("a")) for n in range(20_000))

        def batch() -> None:
            batch_id = stack.start_batch(data)
            wait_for(lambda: stack.batch(batch_id).status == "completed")
            assert stack.openai.files.content(stack.batch(batch_id).output_file_id).content.count(b"\n") == 20_000

        def singles() -> None:
            asyncio.run(post_many(stack.port, 6400, 64))
            wait_for(lambda: not stack.jobs(status="queued", limit=1) and not stack.jobs(status="running", limit=1))

        report = {
            "batch_jobs_a_second": round(20_000 / timed(batch)),
            "single_jobs_a_second": round(6400 / timed(singles)),
        }
        assert not stack.jobs(status="failed")
        return report


def big_batch() -> Report:
    rng = random.Random(0)
    data = jsonl(line(n, chat(rng.randbytes(2015).hex())) for n in range(50_000))
    with serve() as stack:
        waits, accepted = [], threading.Event()

        def probe() -> None:
            while not accepted.wait(0.1):
                waits.append(timed(lambda: stack.submit(chat("a"))))

        def accept() -> None:
            batch_id = stack.start_batch(data)
            wait_for(lambda: stack.batch(batch_id).status != "validating")
            assert stack.batch(batch_id).request_counts.total == 50_000

        (prober := threading.Thread(target=probe)).start()
        seconds = timed(accept)
        accepted.set()
        prober.join()
        return {
            "megabytes": round(len(data) / 2**20),
            "seconds_until_in_progress": round(seconds, 1),
            "gateway_peak_mb": peak_mb(stack),
            "slowest_submission_s": round(max(waits), 2),
        }


def subscribers() -> Report:
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with serve() as stack:
        gate = stack.folder / "gate"
        job_id = stack.submit(chat("a", {"wait": gate}, {"slow": 0.05}, "b" * 20))

        async def subscribe() -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
            reader, writer = await asyncio.open_connection("127.0.0.1", stack.port)
            writer.write(f"GET /v1/jobs/{job_id}/events HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
            await reader.readuntil(b'{"content":"a"}')
            return reader, writer

        async def listen() -> Report:
            streams = [stream for _ in range(20) for stream in await asyncio.gather(*(subscribe() for _ in range(100)))]
            start = time.perf_counter()
            gate.touch()
            texts = await asyncio.gather(*(reader.readuntil(b"event: done") for reader, _ in streams))
            whole = sum(text.count(b'{"content":"b"}') == 20 for text in texts)
            return {"whole_streams": whole, "seconds_for_a_one_second_answer": round(time.perf_counter() - start, 1)}

        return {**asyncio.run(listen()), "gateway_peak_mb": peak_mb(stack)}


def stored_jobs() -> Report:
    with serve() as stack:
        database = open_database(Settings(data_dir=stack.folder / "inferq-data"))
        job_id = stack.run(chat("a"))["id"]
        row = database.read(lambda connection: connection.execute(select(schema.jobs)).one()._asdict())
        rng, report, stored = random.Random(0), {}, 0
        for total in (1000, 1_000_000):
            for start in range(stored, total, 10_000):
                rows = [{**row, "id": f"job_{n:032x}"} for n in range(start, min(total, start + 10_000))]
                database.write(lambda connection, rows=rows: connection.execute(insert(schema.jobs), rows).close())
            stored = total
            time.sleep(3)
            actions = {
                "submit": lambda: stack.submit(chat("a")),
                "get": lambda total=total: stack.job(f"job_{rng.randrange(total):032x}"),
                "list": lambda: stack.jobs(limit=20),
                "list_filtered": lambda: stack.jobs(limit=20, status="succeeded", model="scripted", after=job_id),
                "list_no_match": lambda: stack.jobs(limit=20, kind="image"),
            }
            report[f"ms_with_{total}"] = {
                name: round(1000 * statistics.median(timed(action) for _ in range(200)), 2)
                for name, action in actions.items()
            }
        return report


def refusals() -> Report:
    deep: dict[str, Any] = {"type": "string"}
    for _ in range(200):
        deep = {"type": "array", "items": deep}
    bodies = {
        "body": chat("x" * 40 * 2**20),
        "prompt": chat("x" * 30 * 2**20),
        "depth": chat(guided_json=deep),
        "schema": chat(guided_json={"enum": list(map(str, range(10**6)))}),
        "n": chat(n=10**9),
        "messages": chat(messages=[{"role": "user", "content": ""}] * 500_000),
    }
    files = {
        "file": b" " * 201 * 2**20,
        "line": b"x" * 100 * 2**20,
        "lines": jsonl({"custom_id": str(n)} for n in range(10**6)),
    }
    with serve() as stack:
        stack.run(chat("a"))
        for process in stack.children("inferq_"):
            process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + 2**29,) * 2)
        report = {}
        for name, body in bodies.items():
            response = stack.http.post("/v1/chat/completions", content=json.dumps(body))
            report[name] = response.status_code, round(response.elapsed.total_seconds(), 2)
        response = stack.http.post("/v1/files", data={"purpose": "batch"}, files={"file": files.pop("file")})
        report["file"] = response.status_code, round(response.elapsed.total_seconds(), 2)
        for name, data in files.items():
            start = time.perf_counter()
            report[name] = stack.run_batch(data).errors.data[0].code, round(time.perf_counter() - start, 2)
        assert stack.run(chat("a"))["status"] == "succeeded"
        return {**report, "gateway_peak_mb": peak_mb(stack)}


def overtaking() -> Report:
    rng = random.Random(0)
    prose = workloads.Prose(" ".join(topics.values()), rng)
    passages = [prose.take(80) for _ in range(50)]
    bodies = ({"model": SMALLEST_MODEL, **workloads.ask(f"{n}. {rng.choice(passages)}", 16)} for n in range(50_000))
    with serve(REAL_MODELS) as stack:
        batch_id = stack.start_batch([line(n, body) for n, body in enumerate(bodies)])
        wait_for(lambda: stack.batch(batch_id).request_counts.completed)

        def first_token() -> None:
            body = workloads.ask(prose.take(20), 8)
            with stack.openai.chat.completions.create(model=SMALLEST_MODEL, **body, stream=True) as chunks:
                next(chunk for chunk in chunks if chunk.choices[0].delta.content)

        waits = [time.sleep(rng.random()) or timed(first_token) for _ in range(20)]
        job_id = stack.submit({"model": SMALLEST_MODEL, **workloads.ask("Write an essay.", 500, ignore_eos=True)})
        stack.wait_for_text(job_id)
        stack.children("inferq_worker")[0].kill()
        return {
            "first_token_median_s": round(statistics.median(waits), 2),
            "first_token_slowest_s": round(max(waits), 2),
            "running_again_after_s": round(timed(lambda: wait_for(lambda: stack.job(job_id)["attempts"] == 2)), 1),
        }


def main() -> None:
    measures = {f.__name__: f for f in (throughput, big_batch, subscribers, stored_jobs, refusals, overtaking)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=measures, default=list(measures))
    for name in parser.parse_args().only:
        print(name, json.dumps(measures[name]()), flush=True)


if __name__ == "__main__":
    main()
