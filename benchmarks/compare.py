"""Time batches on inferq and on llama-server, in turns, and print the medians as a Markdown table."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from openai import OpenAI

import drive
import llama_source
import servers
from inferq_shared.settings import STARTER_MODEL
from inferq_worker.hardware import usable_cores

# llama-server's slots, and other flags, that were fastest for each workload.
TUNED = {
    "classify": (1, ""),
    "docqa": (1, ""),
    "extract": (16, ""),
    "rewrite": (8, "--spec-type ngram-simple --spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 8"),
    "chat": (16, ""),
}
DEFAULT_SLOTS = 4


@dataclass(frozen=True)
class Contender:
    start: Callable[[], AbstractContextManager[OpenAI]]
    # Requests in flight at once; None sends the file through /v1/batches.
    concurrency: int | None


def contenders(model: str, workload: str) -> dict[str, Contender]:
    peer = partial(servers.llama_server, llama_source.gguf(model, "q8_0"))
    slots, flags = TUNED[workload]
    tuned_flags = ["-t", str(usable_cores()), "-np", str(slots), *flags.split()]
    return {
        "inferq": Contender(partial(servers.inferq, "model", source=model), None),
        "inferq-requests": Contender(partial(servers.inferq, "model", source=model), 64),
        "inferq-gguf": Contender(partial(servers.inferq, "model", source=llama_source.gguf(model, "q8_0")), None),
        "llama-default": Contender(partial(peer, []), DEFAULT_SLOTS),
        "llama-tuned": Contender(partial(peer, tuned_flags), slots),
    }


def measure(contender: Contender, path: Path) -> dict[str, float]:
    lines = [json.loads(line) for line in path.read_bytes().splitlines()]
    with contender.start() as client:
        start = time.perf_counter()
        if contender.concurrency:
            done = drive.as_requests(client, lines, contender.concurrency)
        else:
            done = drive.as_batch(client, path)
        return drive.report(path, lines, done, time.perf_counter() - start)


def print_table(reports: dict[str, dict[str, list[dict[str, float]]]]) -> None:
    names = list(next(iter(reports.values())))
    print(f"| Workload | {' | '.join(names)} |\n|---{'|---' * len(names)}|")
    for workload, runs in reports.items():
        cells = []
        for name in names:
            seconds = statistics.median(run["seconds"] for run in runs[name])
            cached = statistics.median(run["cached_tokens"] / run["prompt_tokens"] for run in runs[name])
            cells.append(f"{seconds:.1f} s ({cached:.0%})")
        print(f"| {workload} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=STARTER_MODEL, help="a hub id or a folder")
    parser.add_argument("--workloads", nargs="+", choices=TUNED, default=list(TUNED))
    parser.add_argument("--only", nargs="+", metavar="CONTENDER", help="columns of the table")
    parser.add_argument("--runs", type=int, default=3)
    args, workload_options = parser.parse_known_args()
    reports: dict[str, dict[str, list[dict[str, float]]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as folder:
        writer = Path(__file__).with_name("workloads.py")
        subprocess.run([sys.executable, writer, folder, "--model", "model", *workload_options], check=True)
        for workload in args.workloads:
            for _ in range(args.runs):
                for name, contender in contenders(args.model, workload).items():
                    if not args.only or name in args.only:
                        report = measure(contender, Path(folder) / f"{workload}.jsonl")
                        print(name, json.dumps(report), file=sys.stderr, flush=True)
                        reports[workload][name].append(report)
    print_table(reports)


if __name__ == "__main__":
    main()
