"""One key against another, and one very long table. It uses the tests' harness, so run it with PYTHONPATH=tests.

flood         A first key floods the worker and uploads 500,000 lines. A second key's first token and 3-line batch are
              timed all the while.
long_table    `inferq batch` on a CSV of 50,000 rows and of 500,000, on the scripted engine.
"""

import argparse
import csv
import json
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness import INFERQ, environment, jsonl, line
from queue_speed import MODELS, REAL_MODELS, Report, peak_mb, process_peak_mb, serve, timed
from scripted import chat, script
from workloads import SMALLEST_MODEL


def flood(real: bool) -> Report:
    def body(text: str, tokens: int, **options: Any) -> dict[str, Any]:
        if real:
            messages = [{"role": "user", "content": text}]
            return {"model": SMALLEST_MODEL, "messages": messages, "max_tokens": tokens, **options}
        return chat(text, {"slow": 0.02}, {"random": tokens}, **options)

    files = [jsonl(line(n, body(f"Row {part}-{n}", 16)) for n in range(49_950)) for part in range(10)]
    with serve(REAL_MODELS if real else MODELS) as stack:
        first, second = stack.as_key("first"), stack.as_key("second")
        first.submit(body("Tell a story.", 4000, n=128, ignore_eos=real))
        for n in range(300):
            first.submit(body(f"Tell story {n}.", 4000, ignore_eos=real))

        def first_token() -> None:
            with second.openai.chat.completions.create(**body("Say hi.", 8), stream=True) as chunks:
                next(chunk for chunk in chunks if chunk.choices[0].delta.content)

        def small_batch() -> None:
            batch_id = second.start_batch([line(n, body(f"Name colour {n}.", 8)) for n in range(3)])
            while (batch := second.batch(batch_id)).status != "completed":
                time.sleep(0.1)
            assert batch.request_counts.completed == 3

        tokens, batches, start = [], [], time.perf_counter()
        with ThreadPoolExecutor(1) as pool:
            uploads = [pool.submit(first.start_batch, data) for data in files]
            while not all(u.done() and first.batch(u.result()).status == "in_progress" for u in reversed(uploads)):
                tokens.append(timed(first_token))
                batches.append(timed(small_batch))
        return {
            "seconds_until_all_lines_are_accepted": round(time.perf_counter() - start),
            "tries": len(tokens),
            "first_token_s": _median_and_worst(tokens),
            "small_batch_s": _median_and_worst(batches),
            "gateway_peak_mb": peak_mb(stack),
        }


def long_table(rows: int) -> Report:
    with serve() as stack, tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with (folder / "in.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["id", "prompt"], *([n, script(str(n))] for n in range(rows))])
        start = time.perf_counter()
        command = [*INFERQ, "batch", "in.csv", "-o", "out.csv", "--url", stack.url]
        with subprocess.Popen(command, cwd=folder, env=environment()) as run:
            command_mb = 0
            while run.poll() is None:
                with suppress(IndexError):
                    command_mb = process_peak_mb(run.pid)
                time.sleep(0.1)
        seconds = time.perf_counter() - start
        with (folder / "out.csv").open(newline="") as file:
            assert [row["answer"] for row in csv.DictReader(file)] == list(map(str, range(rows)))
        peaks = {"command": command_mb, "gateway": peak_mb(stack), "worker": peak_mb(stack, "inferq_worker")}
        return {"seconds": round(seconds, 1), "peak_mb": peaks}


def _median_and_worst(seconds: list[float]) -> list[float]:
    return [round(statistics.median(seconds), 2), round(max(seconds), 2)]


def main() -> None:
    measures = {
        "flood": lambda: {"scripted": flood(real=False), "real_model": flood(real=True)},
        "long_table": lambda: {rows: long_table(rows) for rows in (50_000, 500_000)},
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=measures, default=list(measures))
    for name in parser.parse_args().only:
        print(name, json.dumps(measures[name]()), flush=True)


if __name__ == "__main__":
    main()
