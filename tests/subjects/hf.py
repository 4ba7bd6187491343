"""The transformers engine's subjects."""

import shutil
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download

from subjects.subject import Subject, load
from workloads import SMALLEST_MODEL


def with_transformers(source, shares=True, **options):
    reference = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32", attn_implementation="eager")

    @torch.inference_mode()
    def logits(tokens):
        return reference(torch.tensor([tokens]), use_cache=False).logits[0, -1].numpy()

    def greedy(tokens, count):
        prompt = torch.tensor([tokens])
        output = reference.generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, do_sample=False
        )
        return output[0, len(tokens) :].tolist()

    return Subject(load(source, **{"device": "cpu", **options}), logits, greedy, shares)


def save_tiny(folder, model_type, dtype=torch.bfloat16, **options):
    """A small model of the real architecture, with random weights and SmolLM2's tokenizer."""
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.1}
    tokens = {"vocab_size": 49152, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **{**sizes, **tokens, **options})
    transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download(SMALLEST_MODEL, name), Path(folder) / name)


def tiny(model_type, shares=True, **options):
    with tempfile.TemporaryDirectory() as folder:
        save_tiny(folder, model_type, **options)
        return with_transformers(folder, shares)


VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
GQA = {"num_key_value_heads": 2, "intermediate_size": 96}
MIXED = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 16}
SUBJECTS = {
    "smollm2": partial(with_transformers, SMALLEST_MODEL),
    "qwen2-biases": partial(tiny, "qwen2", **GQA),
    "qwen3-float32": partial(tiny, "qwen3", dtype=torch.float32, head_dim=32, **GQA),
    "qwen3-fused": partial(tiny, "qwen3", head_dim=32, **GQA),
    "qwen2-fused-windows": partial(tiny, "qwen2", use_sliding_window=True, **GQA, **MIXED | {"head_dim": 32}),
    "granite-scaled-residuals": partial(tiny, "granite", residual_multiplier=0.9, head_dim=32, **GQA),
    "mistral-odd-head-size": partial(tiny, "mistral", sliding_window=200, head_dim=12, **GQA),
    "mistral-window": partial(tiny, "mistral", sliding_window=24, **GQA),
    "gemma3-mixed-windows": partial(tiny, "gemma3_text", hidden_size=48, **GQA, **MIXED),
    "mixtral-experts": partial(tiny, "mixtral", num_local_experts=4, **GQA),
    "gpt2-learned-positions": partial(tiny, "gpt2"),
    "gemma2-soft-cap": partial(tiny, "gemma2", shares=False, attn_logit_softcapping=1.0, **GQA, **MIXED),
    "lfm2-hybrid": partial(tiny, "lfm2", shares=False, layer_types=["conv", "full_attention"], **GQA),
    "mamba-recurrent": partial(tiny, "mamba", shares=False),
    "bloom-alibi": partial(tiny, "bloom", shares=False),
}
if torch.cuda.is_available():
    SUBJECTS["smollm2-cuda"] = partial(with_transformers, SMALLEST_MODEL, device="cuda", dtype="float32")
