"""What each feature costs beside plain sampling, through each interface, for one request and for many."""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

from openai import OpenAI

import drive
import servers
import workloads
from inferq import Client
from workloads import SMALLEST_MODEL

MANY = 32
TOKENS = 24
_TOOL = {"type": "function", "function": {"name": "record", "parameters": workloads.RECORD}}
FEATURES: dict[str, workloads.Body] = {
    "plain": {},
    "top_k, top_p and min_p": {"top_k": 40, "top_p": 0.9, "min_p": 0.05},
    "logprobs, 20 alternatives": {"logprobs": True, "top_logprobs": 20},
    "penalties": {"frequency_penalty": 0.5, "repetition_penalty": 1.1, "no_repeat_ngram_size": 3},
    "stop strings": {"stop": ["never said", "nor this"]},
    "regex": {"guided_regex": "[A-Za-z ,.]{500}", "ignore_eos": False},
    "forced tool call": {"tools": [_TOOL], "tool_choice": "required", "ignore_eos": False},
    "n = 4, a quarter as many": {"n": 4},
}


def as_jobs(client: OpenAI, bodies: list[workloads.Body]) -> None:
    with Client(str(client.base_url)) as jobs:
        for job in jobs.map(bodies):
            job.response()


def as_requests(client: OpenAI, bodies: list[workloads.Body]) -> None:
    lines = [
        {"custom_id": n, "body": {"model": "model", "messages": [], "extra_body": b}} for n, b in enumerate(bodies)
    ]
    drive.as_requests(client, lines, len(lines))


def as_file(send: Callable[[OpenAI, Path], object], client: OpenAI, bodies: list[workloads.Body]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "in.jsonl")
        path.write_text("\n".join(json.dumps({"custom_id": str(n), "body": body}) for n, body in enumerate(bodies)))
        send(client, path)


def by_command(client: OpenAI, path: Path) -> None:
    command = ["batch", path, "-o", path.with_stem("out"), "--url", str(client.base_url)]
    subprocess.run([sys.executable, "-m", "inferq", *command], check=True, capture_output=True)


INTERFACES = {
    "OpenAI route": as_requests,
    "Client.map": as_jobs,
    "/v1/batches": partial(as_file, drive.as_batch),
    "inferq batch": partial(as_file, by_command),
}


def main() -> None:
    rng, text = random.Random(0), " ".join(topics.values())
    start = time.perf_counter()
    with servers.inferq("model", source=SMALLEST_MODEL) as client:
        print(f"`inferq up` is ready after {time.perf_counter() - start:.1f} s.\n")
        print(f"| Seconds for 1 / {MANY} requests | {' | '.join(INTERFACES)} |\n|---{'|---' * len(INTERFACES)}|")
        for name, fields in FEATURES.items():
            cells, prose = [], workloads.Prose(text, rng)
            for send in INTERFACES.values():
                seconds = []
                for count in (1, MANY // fields.get("n", 1)):
                    options = {"temperature": 1, "ignore_eos": True, **fields}
                    bodies = [workloads.ask(prose.take(1)[:60], TOKENS, **options) for _ in range(count)]
                    start = time.perf_counter()
                    send(client, bodies)
                    seconds.append(f"{time.perf_counter() - start:.2f}")
                cells.append(" / ".join(seconds))
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
