"""How often `inferq batch --choices` is right, by set and model. It prints a Markdown table.

A set is a CSV file with the columns `text` and `label`, and a prompt:

    labels.py --set sst2.csv "Sentiment of: {text}" --set intents.csv "{text}"

The labels that a set holds are its choices. Every other row is asked with the choices in reverse order.
"""

import argparse
import csv
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import servers

MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")]
Row = dict[str, str]


def label(url: str, rows: list[Row], prompt: str, *options: str) -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        with (Path(name) / "in.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("text", "label"), *((row["text"], row["label"]) for row in rows)])
        command = [sys.executable, "-m", "inferq", "batch", "in.csv", "-o", "out.csv", "--url", url, "-p", prompt]
        subprocess.run([*command, *options], cwd=name, check=True, capture_output=True)
        with (Path(name) / "out.csv").open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))


def percent_right(rows: list[Row]) -> str:
    return f"{sum(row['answer'] == row['label'] for row in rows) / len(rows):.0%}"


def measure(url: str, rows: list[Row], labels: list[str], prompt: str, schema_too: bool) -> list[str]:
    halves = [(rows[::2], labels), (rows[1::2], labels[::-1])]

    def by_choices(*options: str) -> list[Row]:
        return [
            row for half, order in halves for row in label(url, half, prompt, "--choices", ",".join(order), *options)
        ]

    def by_schema(half: list[Row], order: list[str]) -> list[Row]:
        with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
            print(json.dumps({"properties": {"answer": {"enum": order}}}), file=file, flush=True)
            return label(url, half, prompt, "--schema", file.name)

    start = time.perf_counter()
    answered = sorted(by_choices("--confidence"), key=lambda row: -float(row["confidence"]))
    seconds, middle = time.perf_counter() - start, len(answered) // 2
    # The gateway reuses the answers, so calibrating computes nothing again.
    parts = [answered, answered[:middle], answered[middle:], by_choices("--calibrate")]
    parts += [[row for half, order in halves for row in by_schema(half, order)]] if schema_too else []
    return [*map(percent_right, parts), f"{len(rows) / seconds:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--set", nargs=2, action="append", required=True, metavar=("FILE", "PROMPT"), dest="sets")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--rows", type=int, default=400, help="a random sample of each set")
    parser.add_argument("--schema", action="store_true", help="also ask with a schema that holds an enum")
    args = parser.parse_args()
    columns = [
        "Set",
        "Model",
        "Right",
        "Surer half",
        "Other half",
        "--calibrate",
        *["--schema"] * args.schema,
        "Rows a second",
    ]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for model in args.models:
        with servers.inferq("model", source=model) as client:
            for path, prompt in args.sets:
                with Path(path).open(newline="", encoding="utf-8-sig") as file:
                    rows = list(csv.DictReader(file))
                sample = random.Random(0).sample(rows, min(args.rows, len(rows)))
                cells = measure(
                    str(client.base_url), sample, sorted({row["label"] for row in rows}), prompt, args.schema
                )
                print(f"| {Path(path).stem} | {Path(model).name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
