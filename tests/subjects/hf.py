"""The transformers engine's subjects."""

import shutil
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download

from subjects.hf_vision import DELTA_NET, GEMMA_4
from subjects.subject import Subject, in_type, load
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

    model = load(source, **{"device": "cpu", **options})
    assert model.engine.path.startswith("batched" if shares else "takes turns")
    return Subject(model, logits, greedy, shares)


def save_tiny(folder, model_type, dtype=torch.bfloat16, tokenizer=None, **options):
    """A small model of the real architecture, with random weights, and SmolLM2's tokenizer or the one in a folder."""
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.1}
    tokens = {"vocab_size": 49152, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **{**sizes, **tokens, **options})
    in_type(transformers.AutoModelForCausalLM.from_config(config), dtype).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tokenizer / name if tokenizer else hf_hub_download(SMALLEST_MODEL, name), Path(folder) / name)


def tiny(model_type, shares=True, loading=None, **options):
    with tempfile.TemporaryDirectory() as folder:
        save_tiny(folder, model_type, **options)
        return with_transformers(folder, shares, **loading or {})


GQA = {"num_key_value_heads": 2, "intermediate_size": 96}
MIXED = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 16}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "intermediate_size": 96}
ROUTED |= {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 16}
MAMBA_2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_n_groups": 2, "mamba_chunk_size": 16}
# The conformance suite's prompts lie on both sides of this length, and one answer crosses it.
LONGROPE = {"original_max_position_embeddings": 160, "max_position_embeddings": 4096, "partial_rotary_factor": 0.75}
LONGROPE["rope_parameters"] = {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [1.0, 2, 3, 4, 5, 6]}
SUBJECTS = {
    "smollm2-float32": partial(with_transformers, SMALLEST_MODEL, dtype="float32"),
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
    "gemma2-soft-cap": partial(tiny, "gemma2", attn_logit_softcapping=1.0, **GQA, **MIXED),
    "lfm2-hybrid": partial(tiny, "lfm2", layer_types=["conv", "full_attention"], **GQA),
    "mamba-recurrent": partial(tiny, "mamba", num_hidden_layers=1),
    "gemma4-shared-keys": partial(tiny, "gemma4_text", head_dim=16, **GQA, **GEMMA_4),
    "qwen3-experts-fused": partial(tiny, "qwen3_moe", head_dim=32, **GQA, **EXPERTS),
    "qwen3.5-delta-net": partial(tiny, "qwen3_5_text", head_dim=32, **GQA, **DELTA_NET),
    "qwen3-next": partial(tiny, "qwen3_next", head_dim=32, **GQA, **DELTA_NET, **EXPERTS),
    "granite4-mamba2": partial(tiny, "granitemoehybrid", layer_types=["mamba", "attention"], **GQA, **MAMBA_2),
    "gpt-oss-sinks": partial(tiny, "gpt_oss", num_local_experts=4, num_experts_per_tok=2, **GQA, **MIXED),
    "ministral3": partial(tiny, "ministral3", head_dim=32, **GQA),
    "phi4-longrope": partial(tiny, "phi3", **GQA, **LONGROPE),
    "glm4": partial(tiny, "glm4", head_dim=32, **GQA),
    "glm4-experts": partial(tiny, "glm4_moe", head_dim=32, num_key_value_heads=2, **ROUTED),
    "deepseek3-latent": partial(tiny, "deepseek_v3", num_key_value_heads=4, **ROUTED, **LATENT),
    "bloom-alibi": partial(tiny, "bloom", shares=False),
}
if torch.cuda.is_available():
    SUBJECTS["smollm2-cuda"] = partial(with_transformers, SMALLEST_MODEL, device="cuda", dtype="float32")
