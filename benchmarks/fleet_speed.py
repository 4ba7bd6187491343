"""Time workers on two cores, through /v1/batches with SmolLM2-135M.

    fleet_speed.py [--scale X] [--only replicas|sharing]

replicas  Two workers, each pinned to a core, against one worker on one core. The target is 1.8 or more.
sharing   Two models on the same two cores, busy at once, against the same work in turn. The target is 1.25 or less.

Prints one JSON line a run, and one a comparison. Keep the machine otherwise idle.
"""

import argparse
import json
import os
import random
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics

from openai import OpenAI

import drive
import servers
import workloads
from workloads import SMALLEST_MODEL

# Few enough that a short batch fills each replica several times over, as a long one does at the default.
SLOTS = 8
ANSWER_TOKENS = 48


@contextmanager
def serve(names: str, cpus: list[int], replicas: int = 1) -> Iterator[OpenAI]:
    model = {"source": SMALLEST_MODEL, "device": "cpu", "cpus": ",".join(map(str, cpus)), "replicas": replicas}
    with servers.fleet({name: {**model, "slots": SLOTS} for name in names}) as client:
        # /ready needs only one replica of each model.
        while sum(w["state"] == "ready" for w in client.get("/workers", cast_to=object)["data"]) < replicas * len(
            names
        ):
            time.sleep(0.2)
        yield client


def run(client: OpenAI, label: str, model: str, seed: int, scale: float) -> float:
    """Returns the seconds that one batch took."""
    rng = random.Random(seed)
    bodies = workloads.chat(workloads.Prose(" ".join(topics.values()), rng), rng, scale)
    request = {"method": "POST", "url": "/v1/chat/completions"}
    lines = [
        {"custom_id": str(n), **request, "body": {**body, "model": model, "max_tokens": ANSWER_TOKENS}}
        for n, body in enumerate(bodies)
    ]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / f"{label}.jsonl"
        path.write_text("".join(json.dumps(line) + "\n" for line in lines))
        start = time.perf_counter()
        done = drive.as_batch(client, path)
        seconds = time.perf_counter() - start
    print(json.dumps(drive.report(path, lines, done, seconds)), flush=True)
    return seconds


def replicas(cpus: list[int], scale: float) -> dict[str, float]:
    with serve("a", cpus[:1]) as client:
        one = run(client, "one-worker", "a", 0, 2 * scale)
    with serve("a", cpus, replicas=2) as client:
        two = run(client, "two-workers", "a", 0, 2 * scale)
    return {"two_workers_speedup": round(one / two, 2)}


def sharing(cpus: list[int], scale: float) -> dict[str, float]:
    """Each way has a fresh server, and each model its own prompts, so that no stored answer is reused."""
    with serve("ab", cpus) as client:
        in_turn = sum(run(client, f"{name}-in-turn", name, ord(name), scale) for name in "ab")
    with serve("ab", cpus) as client, ThreadPoolExecutor() as pool:
        at_once = max(pool.map(lambda name: run(client, f"{name}-at-once", name, ord(name), scale), "ab"))
    return {"time_at_once_over_in_turn": round(at_once / in_turn, 2)}


def main() -> None:
    comparisons = {"replicas": replicas, "sharing": sharing}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--only", choices=comparisons)
    args = parser.parse_args()
    if len(cpus := sorted(os.sched_getaffinity(0))[:2]) < 2:
        raise SystemExit("this needs two cores")
    for name in [args.only] if args.only else comparisons:
        print(json.dumps(comparisons[name](cpus, args.scale)), flush=True)


if __name__ == "__main__":
    main()
