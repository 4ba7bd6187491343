"""How far each way of running a model is from transformers in float32, on the greedy workloads."""

import argparse
import json

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import llama_source
import workloads
from inferq_shared.protocol.text.requests import ChatRequest
from inferq_shared.settings import ModelSettings
from inferq_worker.engines.base import Logits, TextModel
from inferq_worker.engines.loading import load_model
from inferq_worker.machine.cpus import usable_cores
from inferq_worker.machine.placement import Share
from inferq_worker.text.decoding.scheduler import Scheduler
from inferq_worker.text.decoding.sequence import Sequence
from inferq_worker.text.prompts.prompt import PromptFormat
from workloads import SMALLEST_MODEL


class Recorded(Sequence):
    """Keeps the logits that each token was picked from."""

    def __init__(self, model: TextModel, request: ChatRequest, prompt: list[int]) -> None:
        super().__init__(model, request, prompt)
        self.logits: list[Logits] = []

    def advance(self, logits: Logits) -> None:
        self.logits.append(logits.copy())
        super().advance(logits)


def answer(settings: ModelSettings, requests: list[ChatRequest]) -> list[Recorded]:
    model = load_model(settings, Share(usable_cores(), 2**31))
    prompts = PromptFormat(model, settings)
    sequences = [Recorded(model, request, prompts.prompts(request)[0].tokens) for request in requests]
    scheduler = Scheduler(model.engine, settings.step_tokens, settings.draft_tokens, model.max_drafting_jobs)
    for sequence in sorted(sequences, key=lambda sequence: sequence.tokens):
        scheduler.add(sequence)
    while scheduler.busy:
        scheduler.step()
    return sequences


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALLEST_MODEL, help="a hub id or a folder")
    args, workload_options = parser.parse_known_args()
    with workloads.written(*workload_options) as folder:
        files = [folder / f"{name}.jsonl" for name in ("classify", "docqa", "rewrite")]
        requests = [ChatRequest(**json.loads(line)["body"]) for f in files for line in f.read_bytes().splitlines()]
    reference = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
    expectations: dict[tuple[int, ...], torch.Tensor] = {}
    print("| Engine | Answers equal to float32's | KL divergence a token |\n|---|---|---|")
    for name, settings in {
        "transformers": ModelSettings(source=args.model),
        "transformers, int8": ModelSettings(source=args.model, int8=True),
        "llama-cpp, Q8_0": ModelSettings(source=str(llama_source.gguf(args.model, "q8_0"))),
    }.items():
        equal, divergences = 0, []
        for sequence in answer(settings, requests):
            # An answer is the reference's own if the reference, shown all that came before, picks each of its tokens.
            if (shown := tuple(sequence.tokens[:-1])) not in expectations:
                output = reference(torch.tensor([shown]), logits_to_keep=len(sequence.logits), use_cache=False)
                expectations[shown] = output.logits[0]
            expected = expectations[shown].double().log_softmax(1)
            actual = torch.from_numpy(np.stack(sequence.logits)).double().log_softmax(1)
            equal += expected.argmax(1).tolist() == sequence.tokens[sequence.prompt_tokens :]
            divergences += (expected.exp() * (expected - actual)).sum(1).tolist()
        print(f"| {name} | {equal} of {len(requests)} | {np.mean(divergences):.2g} |", flush=True)


if __name__ == "__main__":
    main()
