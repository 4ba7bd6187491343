"""How far each way of running a model is from `dtype = "float32"`, on the greedy workloads."""

import argparse
import json
import tempfile
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import compare
import llama_source
import workloads
from inferq_shared.protocol.text.requests import ChatRequest
from inferq_shared.settings import ModelSettings
from inferq_worker.engines.base import Logits, TextModel
from inferq_worker.engines.loading import load_model
from inferq_worker.machine.cpus import usable_cores
from inferq_worker.machine.placement import Share
from inferq_worker.text.decoding.sequence import Sequence
from inferq_worker.text.prompts.prompt import PromptFormat
from inferq_worker.text.runner import scheduler_for
from workloads import SMALLEST_MODEL

ENGINES = ["default", "int8", "llama-cpp", *compare.OPENVINO]


class Answer(NamedTuple):
    tokens: list[int]
    # What each token was picked from. OpenVINO gives none.
    logits: list[Logits]


class Recorded(Sequence):
    """Keeps the logits that each token was picked from."""

    def __init__(self, model: TextModel, request: ChatRequest, prompt: list[int]) -> None:
        super().__init__(model, request, prompt)
        self.logits: list[Logits] = []

    def advance(self, logits: Logits) -> None:
        self.logits.append(logits.copy())
        super().advance(logits)


def answer(settings: ModelSettings, lines: list[bytes]) -> list[Answer]:
    model = load_model(settings, Share(usable_cores(), 2**32))
    prompts, requests = PromptFormat(model, settings), [ChatRequest(**json.loads(line)["body"]) for line in lines]
    sequences = [Recorded(model, request, prompts.prompts(request)[0].tokens) for request in requests]
    scheduler = scheduler_for(model, settings)
    for sequence in sorted(sequences, key=lambda sequence: sequence.tokens):
        scheduler.add(sequence)
    while scheduler.busy:
        scheduler.step()
    return [Answer(sequence.tokens[sequence.prompt_tokens :], sequence.logits) for sequence in sequences]


def answers_of(engine: str, model: str, lines: list[bytes]) -> list[Answer]:
    if engine.startswith("openvino"):
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(b"\n".join(lines))
            return [Answer(tokens, []) for tokens in compare.run_openvino(engine, model, Path(file.name))["answers"]]
    source = str(llama_source.gguf(model, "q8_0")) if engine == "llama-cpp" else model
    return answer(ModelSettings(source=source, int8=engine == "int8"), lines)


def table_row(name: str, exact: list[Answer], actual: list[Answer]) -> str:
    """Two answers' logits are compared up to and including the first token in which they differ."""
    divergences = []
    for first, second in zip(exact, actual, strict=True):
        for place, *rows in zip(count(), first.logits, second.logits, strict=False):
            expected, found = (torch.from_numpy(row).double().log_softmax(0) for row in rows)
            divergences.append(float((expected.exp() * (expected - found)).sum()))
            if first.tokens[place] != second.tokens[place]:
                break
    equal = sum(first.tokens == second.tokens for first, second in zip(exact, actual, strict=True))
    return f"| {name} | {equal} of {len(exact)} | {f'{np.mean(divergences):.2g}' if divergences else ''} |"


def greedy_lines(workload_options: list[str]) -> list[bytes]:
    with workloads.written(*workload_options) as folder:
        files = [folder / f"{name}.jsonl" for name in ("classify", "docqa", "rewrite")]
        return [line for file in files for line in file.read_bytes().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to workloads.py.")
    parser.add_argument("--model", default=SMALLEST_MODEL, help="a hub id or a folder")
    parser.add_argument("--only", nargs="+", choices=ENGINES, default=ENGINES)
    args, workload_options = parser.parse_known_args()
    lines = greedy_lines(workload_options)
    exact = answer(ModelSettings(source=args.model, dtype="float32"), lines)
    print("| Engine | Answers equal to float32's | KL divergence a token |\n|---|---|---|")
    for engine in args.only:
        print(table_row(engine, exact, answers_of(engine, args.model, lines)), flush=True)


if __name__ == "__main__":
    main()
