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

RUNS = 3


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
    model = parser.parse_args().model
    gguf = llama_source.gguf(model, "q8_0")
    starts = {
        "llama-server": partial(servers.llama_server, gguf, ["-t", str(usable_cores()), "-np", "1"]),
        "inferq, llama-cpp engine": partial(servers.inferq, "model", source=gguf),
        "inferq, transformers": partial(servers.inferq, "model", source=model),
    }
    rng = random.Random(0)
    warm_up, *bodies = workloads.chat(workloads.Prose(" ".join(topics.values()), rng), rng, scale=0.15)
    results = defaultdict(list)
    for _ in range(RUNS):
        for name, start in starts.items():
            with start() as client:
                measure(client, warm_up)
                results[name] += [measure(client, body) for body in bodies]
    print("| Server | First token | Tokens a second |\n|---|---|---|")
    for name, pairs in results.items():
        first_s, rate = map(statistics.median, zip(*pairs, strict=True))
        print(f"| {name} | {first_s * 1000:.0f} ms | {rate:.0f} |")


if __name__ == "__main__":
    main()
