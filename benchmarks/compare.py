"""Time batches on inferq and on llama-server, in turns, and print the medians as a Markdown table."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

from openai import OpenAI

import drive
import llama_source
import servers
import workloads
from inferq_worker.engines.kernels.vectors import LANES
from inferq_worker.machine.cpus import usable_cores
from workloads import SMALLEST_MODEL

# llama-server's slots, and other flags, that were fastest for each workload.
TUNED = {
    "classify": (1, ""),
    "docqa": (1, ""),
    "extract": (16, ""),
    "rewrite": (24, ""),
    "chat": (32, ""),
}
TUNED_FOR_AVX2 = TUNED | {
    "rewrite": (8, "--spec-type ngram-simple --spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 8"),
    "chat": (16, ""),
}
# It shares a hybrid's prefix only from a checkpoint. It saves one a micro-batch before the prompt's end, and one at the
# user's turn if it knows the template.
KNOWN_TEMPLATE = "-cms 0 --reasoning off --chat-template-file {source}/models/templates/Qwen3.5-4B.jinja"
TUNED_FOR_HYBRIDS = {
    "classify": (1, KNOWN_TEMPLATE),
    "docqa": (1, "-cms 0 -ub 32"),
    "extract": (16, KNOWN_TEMPLATE),
    "rewrite": (24, "-ctxcp 0 -cram 0"),
    "chat": (32, "-ctxcp 0 -cram 0 -fa off"),
}
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PEER = "llama-tuned"
# The weights' type, and OpenVINO's properties.
OPENVINO = {"openvino": ["q8_0"], "openvino-f16": ["f16"], "openvino-f32": ["f16", "INFERENCE_PRECISION_HINT=f32"]}

Report = dict[str, float]
Contender = Callable[[Path], Report]


def contenders(model: str, workload: str) -> dict[str, Contender]:
    """Each takes a batch file. Models are converted only for the contenders that run."""
    config = Path(model) / "config.json"
    is_hybrid = config.exists() and "linear_attention" in config.read_text()
    slots, flags = (TUNED_FOR_HYBRIDS if is_hybrid else TUNED if LANES == 16 else TUNED_FOR_AVX2).get(workload, (1, ""))
    if slots > 1:
        # By default each slot gets the model's whole context, which a larger model has no memory for.
        flags += f" -c {1024 * slots}"

    def gguf() -> dict[str, Path]:
        projector = {"mmproj": llama_source.gguf(model, "f16", "--mmproj")} if workload == "vision" else {}
        return {"source": llama_source.gguf(model, "q8_0"), **projector}

    def peer(*flags: str) -> AbstractContextManager[OpenAI]:
        files, flags = gguf(), tuple(flag.format(source=llama_source.source()) for flag in flags)
        return servers.llama_server(
            files.pop("source"), [*flags, *(word for name, path in files.items() for word in (f"--{name}", str(path)))]
        )

    ours = partial(servers.inferq, "model", source=model)
    return {
        "inferq": partial(measure, ours, None),
        "inferq-int8": partial(measure, partial(ours, int8=True), None),
        "inferq-requests": partial(measure, ours, 64),
        "inferq-gguf": partial(measure, lambda: ours(**gguf()), None),
        **{name: partial(measure_openvino, name, model) for name in OPENVINO},
        PEER: partial(measure, partial(peer, "-t", str(usable_cores()), "-np", str(slots), *flags.split()), slots),
    }


def measure(start_server: Callable[[], AbstractContextManager[OpenAI]], concurrency: int | None, path: Path) -> Report:
    """Without a number of requests to keep in flight, the file goes through /v1/batches."""
    lines = [json.loads(line) for line in path.read_bytes().splitlines()]
    with start_server() as client:
        start = time.perf_counter()
        done = drive.as_requests(client, lines, concurrency) if concurrency else drive.as_batch(client, path)
        return drive.report(path, lines, done, time.perf_counter() - start)


def measure_openvino(name: str, model: str, path: Path) -> Report:
    run = run_openvino(name, model, path)
    return {"seconds": run["seconds"], "completion_tokens": sum(map(len, run["answers"]))}


def run_openvino(name: str, model: str, path: Path) -> Any:
    number_type, *properties = OPENVINO[name]
    script, gguf = Path(__file__).with_name("openvino_peer.py"), llama_source.gguf(model, number_type)
    done = subprocess.run([sys.executable, script, model, gguf, path, *properties], check=True, capture_output=True)
    return json.loads(done.stdout.splitlines()[-1])


def print_table(seconds: dict[str, dict[str, float]], peer: str = PEER) -> None:
    """Takes each contender's time for each workload."""
    columns = list(next(iter(seconds.values())))
    print(f"| Seconds | {' | '.join(columns)} | Speed-up |\n|---{'|---' * len(columns)}|---|")
    for name, times in seconds.items():
        mean = statistics.geometric_mean(seconds.get(peer, times)[w] / times[w] for w in columns)
        print(f"| {name} | {' | '.join(f'{time:.1f}' for time in times.values())} | {mean:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to workloads.py.")
    parser.add_argument("--model", default=SMALLEST_MODEL, help="a hub id or a folder")
    parser.add_argument("--workloads", nargs="+", choices=[*TUNED, "vision"], default=list(TUNED))
    parser.add_argument("--only", nargs="+", metavar="CONTENDER", help="rows of the table")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the speed-ups in")
    args, workload_options = parser.parse_known_args()
    seconds: dict[str, dict[str, float]] = defaultdict(dict)
    with workloads.written(*workload_options) as folder:
        for workload in args.workloads:
            runs = defaultdict(list)
            every = contenders(VISION_MODEL if workload == "vision" else args.model, workload)
            for name in (args.only or list(every)) * args.runs:
                report = every[name](folder / f"{workload}.jsonl")
                print(name, json.dumps(report), file=sys.stderr, flush=True)
                runs[name].append(report["seconds"])
                seconds[name][workload] = statistics.median(runs[name])
    print_table(seconds)
    if args.chart:
        from chart import draw

        draw(seconds, PEER, args.chart)


if __name__ == "__main__":
    main()
