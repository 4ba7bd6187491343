"""One streamed request at a time: the wait for the first token, and the tokens a second after it."""

import argparse
import random
import statistics
import time
from collections import defaultdict
from functools import partial
from pydoc_data.topics import topics

from openai import OpenAI

import llama_source
import servers
import workloads
from inferq_worker.machine.cpus import usable_cores
from workloads import SMALLEST_MODEL


def measure(client: OpenAI, body: workloads.Body) -> tuple[float, float]:
    times, tokens = [], 0
    start = time.perf_counter()
    for chunk in client.chat.completions.create(
        model="model", stream=True, stream_options={"include_usage": True}, **body
    ):
        if chunk.choices and chunk.choices[0].delta.content:
            times.append(time.perf_counter())
        tokens = chunk.usage.completion_tokens if chunk.usage else tokens
    return times[0] - start, (tokens - 1) / (times[-1] - times[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALLEST_MODEL, help="a hub id or a folder")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", nargs="+", metavar="SERVER", help="rows of the table")
    args = parser.parse_args()
    gguf, flags = partial(llama_source.gguf, args.model), ["-t", str(usable_cores()), "-np", "1"]
    starts = {
        "llama-q8": lambda: servers.llama_server(gguf("q8_0"), flags),
        "inferq-gguf": lambda: servers.inferq("model", source=gguf("q8_0")),
        "inferq-int8": partial(servers.inferq, "model", source=args.model, int8=True),
        "llama-f16": lambda: servers.llama_server(gguf("f16"), flags),
        "inferq": partial(servers.inferq, "model", source=args.model),
    }
    if args.model != SMALLEST_MODEL:
        starts |= {
            f"{name}-draft": partial(starts[name], draft_model=SMALLEST_MODEL) for name in ("inferq-int8", "inferq")
        }
    rng = random.Random(0)
    warm_up, *bodies = workloads.chat(workloads.Prose(" ".join(topics.values()), rng), rng, scale=0.15)
    results = defaultdict(list)
    for name in (args.only or list(starts)) * args.runs:
        with starts[name]() as client:
            measure(client, warm_up | {"max_tokens": 8})
            results[name] += [measure(client, body) for body in bodies]
    print("| Server | First token | Tokens a second |\n|---|---|---|")
    for name, pairs in results.items():
        first_s, rate = map(statistics.median, zip(*pairs, strict=True))
        print(f"| {name} | {first_s * 1000:.0f} ms | {rate:.0f} |")


if __name__ == "__main__":
    main()
