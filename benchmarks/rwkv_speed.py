"""Time RWKV-7 jobs under the scheduler and in a loop over the rwkv package's `forward`, in turns."""

import argparse
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from inferq_shared.protocol.text.requests import CompletionRequest
from inferq_shared.settings import ModelSettings
from inferq_worker.engines.base import TextModel
from inferq_worker.engines.loading import load_model
from inferq_worker.machine.cpus import usable_cores
from inferq_worker.machine.memory import keep_freed_memory
from inferq_worker.machine.placement import Share
from inferq_worker.text.decoding.scheduler import Scheduler
from inferq_worker.text.decoding.sequence import Sequence

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from subjects.rwkv7 import package_greedy, package_model, save_checkpoint

SHAPE_0_1B = {"layers": 12, "channels": 768, "ranks": (64, 64, 32, 128)}


def scheduled(model: TextModel, step_tokens: int, prompts: list[list[int]], count: int) -> list[list[int]]:
    # A new scheduler knows no prefixes, so no round gains from the one before.
    scheduler = Scheduler(model.engine, step_tokens)
    sequences = [Sequence(model, CompletionRequest(prompt=p, temperature=0, max_tokens=count), p) for p in prompts]
    for sequence in sequences:
        scheduler.add(sequence)
    while scheduler.busy:
        scheduler.step()
    return [sequence.tokens[sequence.prompt_tokens :] for sequence in sequences]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=32)
    parser.add_argument("--prompt-tokens", type=int, default=16)
    parser.add_argument("--answer-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with one thread")
    options = parser.parse_args()
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        path = save_checkpoint(Path(folder) / "model.pth", **SHAPE_0_1B)
        settings = ModelSettings(source=str(path), device="cpu", slots=options.jobs)
        model, reference = load_model(settings, Share(options.threads, 2**32)), package_model(path)
    contenders = {
        "inferq": partial(scheduled, model, settings.step_tokens),
        "rwkv package": lambda prompts, count: [package_greedy(reference, prompt, count) for prompt in prompts],
    }
    prompts = np.random.default_rng(0).integers(1, 65000, (options.jobs, options.prompt_tokens)).tolist()
    clock = time.process_time if options.cpu_time else time.perf_counter
    for run in contenders.values():
        # TorchScript optimises the package's code during its first calls.
        run(prompts[:3], 4)
    rates, answers = {name: [] for name in contenders}, {}
    for _ in range(options.rounds):
        for name, run in contenders.items():
            start = clock()
            answers[name] = run(prompts, options.answer_tokens)
            rates[name].append(sum(map(len, answers[name])) / (clock() - start))
    print("| | Answer tokens a second, median | Each round |\n|---|---|---|")
    for name, values in rates.items():
        print(f"| {name} | {statistics.median(values):.0f} | {', '.join(f'{value:.0f}' for value in values)} |")
    ours, theirs = map(statistics.median, rates.values())
    same = sum(a == b for a, b in zip(*answers.values(), strict=True))
    print(f"\n{ours / theirs:.1f}x. {same} of {options.jobs} answers are the same. {vars(options)}")


if __name__ == "__main__":
    main()
