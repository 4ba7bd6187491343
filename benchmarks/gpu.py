"""The transformers engine on a GPU: the conformance suite, then five workloads beside transformers' own batching.

The weights are random and the tokenizer is made on the spot, so it needs no network, Redis or download.
"""

import argparse
import gc
import json
import logging
import sys
import tempfile
import time
from dataclasses import fields
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace
from typing import Any

import huggingface_hub.constants
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast, Qwen3Config

import workloads
from inferq_shared.protocol.jobs import Job
from inferq_shared.settings import ModelSettings
from inferq_shared.store.suspects import Suspicion
from inferq_worker.engines.base import Attempt, Share, TextModel
from inferq_worker.engines.common.torch_devices import existing_device
from inferq_worker.engines.hf.build import build_engine
from inferq_worker.engines.hf.vocabulary import HfVocabulary
from inferq_worker.machine.cpus import usable_cores
from inferq_worker.text.answers import Answers
from inferq_worker.text.runner import TextRunner

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import conformance
from subjects import hf

SHAPES = {
    "qwen3-8b": {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "vocab_size": 151936},
    "tiny": {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 8192, "head_dim": 16},
}
# These are also checked in bfloat16, and must not fall back to the portable attention.
FIRST_SUBJECTS = ("qwen3-fused", "gemma2-soft-cap", "gpt-oss-sinks", "qwen3-experts-fused")
WORKLOADS = ("classify", "docqa", "extract", "rewrite", "chat")
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Logits this far apart make a model about as sure of its next token as a trained one.
LOGIT_SPREAD = 5
LONGEST_S = 540


def make_tokenizer(folder: Path) -> Any:
    trained = ByteLevelBPETokenizer()
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    trained.train_from_iterator(topics.values(), vocab_size=8192, special_tokens=special, show_progress=False)
    trained.save(path := str(folder / "tokenizer.json"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=path, eos_token=special[2])
    tokenizer.save_pretrained(folder)
    return tokenizer


def check_conformance(device: str, tokenizer: Path, seconds: float) -> bool:
    deadline, passed = time.monotonic() + seconds, True
    names = [name for name, make in hf.SUBJECTS.items() if make.func is hf.tiny]
    first = [(name, dtype) for name in FIRST_SUBJECTS for dtype in ("float32", "bfloat16")]
    for name, dtype in dict.fromkeys([*first, *((name, "float32") for name in names)]):
        outcome = "not run, for lack of time"
        try:
            if time.monotonic() < deadline:
                outcome = f"passes, {check_subject(name, dtype, device, tokenizer)}"
        except Exception:
            logging.exception(name)
            outcome, passed = "FAILS", False
        release_memory()
        print(f"{name}, {dtype}: {outcome}", flush=True)
    return passed


def check_subject(name: str, dtype: str, device: str, tokenizer: Path) -> str:
    subject = hf.SUBJECTS[name](tokenizer=tokenizer, loading={"device": device, "dtype": dtype, "kv_cache_mb": 64})
    if dtype != "float32":
        # The reference is in float32, and rounding may turn a near tie.
        subject.tolerance, subject.assert_greedy = 0.2, lambda *_: None
    for check in conformance.CHECKS:
        conformance.run(check, subject)
    assert device == "cpu" or name not in FIRST_SUBJECTS or "paged attention" in subject.engine.path
    return subject.engine.path


def random_model(shape: str, device: str) -> Any:
    config = Qwen3Config(**SHAPES[shape], num_attention_heads=32, num_key_value_heads=8, max_position_embeddings=8192)
    torch.manual_seed(0)
    with existing_device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False).eval()
    model.lm_head.weight.normal_(std=LOGIT_SPREAD / config.hidden_size**0.5)
    return model


def text_runner(model: Any, tokenizer: Any) -> TextRunner:
    settings, vocabulary = ModelSettings(source="random"), HfVocabulary(tokenizer, {tokenizer.eos_token_id})
    checkpoint: Any = SimpleNamespace(packs=False, read=lambda pack: model)
    engine, _ = build_engine(checkpoint, None, vocabulary, settings, Share(usable_cores(), 2**30))
    return TextRunner(TextModel(engine, vocabulary, str(model.device), TEMPLATE), settings, ())


def run_inferq(runner: TextRunner, bodies: list[dict[str, Any]], owner: str) -> tuple[float, list[Answers]]:
    """An owner shares no prefix with an earlier run's."""
    facts: Any = dict.fromkeys(field.name for field in fields(Job))
    job = Job(
        **facts | {"id": "job", "kind": "chat", "priority": 0, "batch_id": "batch", "created_at": 0, "owner": owner}
    )
    start = time.perf_counter()
    in_order = sorted(bodies, key=lambda body: repr(body["messages"]))
    jobs = {Attempt(job, Suspicion()): runner.prepare(job, body) for body in in_order}
    runner.submit(jobs)
    while not all(attempt.outcome.done() for attempt in jobs):
        runner.step(lambda _: None)
    if errors := [error for attempt in jobs if (error := attempt.outcome.result().error)]:
        raise SystemExit(errors[0]["message"])
    return time.perf_counter() - start, list(jobs.values())


def run_transformers(
    model: Any, jobs: list[tuple[list[int], int]], temperature: float, top_p: float, deadline: float
) -> float:
    """Each prompt, as tokens, gets as long an answer as inferq wrote. The second of two runs is timed."""
    sampling = {"do_sample": True, "temperature": temperature, "top_p": top_p} if temperature else {}
    config = GenerationConfig(**sampling, max_new_tokens=max(count for _, count in jobs), eos_token_id=-1)
    with model.continuous_batching_context_manager(config, timeout=5) as manager:
        for first_token in (0, 1):
            start = time.perf_counter()
            for prompt, count in jobs:
                manager.add_request([first_token, *prompt[1:]], max_new_tokens=count)
            for _ in jobs:
                if not (result := manager.get_result(timeout=max(1, deadline - time.monotonic()))) or result.error:
                    raise SystemExit(f"transformers did not finish: {result.error if result else 'out of time'}")
        return time.perf_counter() - start


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to workloads.py.")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-8b")
    parser.add_argument("--conformance-s", type=float, default=180, help="no further model is checked after this long")
    args, workload_options = parser.parse_known_args()
    # transformers' batching would look for kernels on the hub.
    huggingface_hub.constants.HF_HUB_OFFLINE = True
    if args.device != "cpu":
        torch.cuda.set_device(existing_device(args.device))
    deadline = time.monotonic() + LONGEST_S
    with tempfile.TemporaryDirectory() as name, workloads.written(*workload_options) as folder:
        files = {workload: (folder / f"{workload}.jsonl").read_bytes().splitlines() for workload in WORKLOADS}
        tokenizer = make_tokenizer(Path(name))
        passed = check_conformance(args.device, Path(name), args.conformance_s)
    release_memory()
    runner, ours, work = text_runner(random_model(args.shape, args.device), tokenizer), {}, {}
    print(f"{args.shape}: {runner.path}")
    for workload, lines in files.items():
        bodies = [json.loads(line)["body"] for line in lines]
        run_inferq(runner, bodies, f"warming up for {workload}")
        ours[workload], answers = run_inferq(runner, bodies, workload)
        jobs = [(a.sequences[0].tokens[: a.usage.input_tokens], a.usage.output_tokens) for a in answers]
        work[workload] = jobs, answers[0].request.temperature, answers[0].request.top_p
        print(f"{workload}: {ours[workload]:.2f} s", flush=True)
    del runner, answers
    release_memory()
    model = random_model(args.shape, args.device)
    print("| Seconds | inferq | transformers | Speed-up |\n|---|---|---|---|")
    for workload in WORKLOADS:
        theirs = run_transformers(model, *work[workload], deadline)
        print(f"| {workload} | {ours[workload]:.2f} | {theirs:.2f} | {theirs / ours[workload]:.2f} |", flush=True)
        release_memory()
    sys.exit(not passed)


if __name__ == "__main__":
    main()
