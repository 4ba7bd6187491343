"""Jobs a second with 1 and with 16 scripted workers, on a PostgreSQL that is 2 ms away. It needs PYTHONPATH=tests."""

import argparse
import asyncio
import json
import multiprocessing
import tempfile
import time
from pathlib import Path

import psutil

from harness import Stack, free_port, line
from queue_speed import post_many, timed, wait_for
from scripted import chat
from services import Postgres

# One worker can then finish at most 160 jobs a second.
_MODEL = {"source": "none", "engine": "scripted:load", "slots": 16}
_JOB = chat({"slow": 0.05}, "a")


def delay_forever(port: int, target_port: int, delay_s: float) -> None:
    """A TCP proxy that holds back what clients send."""

    async def pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay_s: float) -> None:
        while data := await reader.read(2**16):
            if delay_s:
                asyncio.get_running_loop().call_later(delay_s, writer.write, data)
            else:
                writer.write(data)
        writer.close()

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        their_reader, their_writer = await asyncio.open_connection("127.0.0.1", target_port)
        await asyncio.gather(pump(reader, their_writer, delay_s), pump(their_reader, writer, 0), return_exceptions=True)

    async def serve() -> None:
        await (await asyncio.start_server(connect, "127.0.0.1", port)).serve_forever()

    asyncio.run(serve())


def measure(url: str, workers: int, seconds: float) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        stack = Stack(Path(folder), {"scripted": {**_MODEL, "replicas": workers}}, database_url=url)
        try:
            stack.start()
            wait_for(lambda: [w["state"] for w in stack.http.get("/v1/workers").json()["data"]] == ["ready"] * workers)
            batch_id = stack.start_batch([line(n, _JOB) for n in range(50_000)])
            wait_for(lambda: stack.batch(batch_id).request_counts.completed)
            time.sleep(2)
            before, _ = stack.batch(batch_id).request_counts.completed, psutil.cpu_percent()
            time.sleep(seconds)
            rate, busy = (stack.batch(batch_id).request_counts.completed - before) / seconds, psutil.cpu_percent()
            stack.ended_batch(stack.openai.batches.cancel(batch_id).id)
            accepted = 1920 / timed(lambda: asyncio.run(post_many(stack.port, 1920, 64)))
            return {"lines_a_second": round(rate), "cpu_percent": busy, "submissions_a_second": round(accepted)}
        finally:
            stack.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--delay-ms", type=float, default=2)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--seconds", type=float, default=15)
    args = parser.parse_args()
    postgres, port = Postgres().start(), free_port()
    proxy = multiprocessing.Process(target=delay_forever, args=(port, postgres.port, args.delay_ms / 1000))
    proxy.start()
    try:
        for workers in args.workers:
            url = postgres.new_database().replace(str(postgres.port), str(port))
            print(workers, json.dumps(measure(url, workers, args.seconds)), flush=True)
    finally:
        proxy.kill()
        postgres.remove()


if __name__ == "__main__":
    main()
