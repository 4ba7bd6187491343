"""Save a model of a real one's shape, with random weights and SmolLM2's tokenizer."""

import argparse
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from workloads import SMALLEST_MODEL

SHAPES = {
    "qwen2.5-0.5b": {
        "model_type": "llama",
        "hidden_size": 896,
        "intermediate_size": 4864,
        "num_attention_heads": 14,
        "num_key_value_heads": 2,
    },
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
    },
    # Qwen3-MoE's design, at the size of Granite 3.1 1B-A400M.
    "moe-1b": {
        "model_type": "qwen3_moe",
        "hidden_size": 1024,
        "moe_intermediate_size": 512,
        "num_experts": 32,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 64,
    },
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="qwen2.5-0.5b")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(SMALLEST_MODEL)
    config = AutoConfig.for_model(
        **SHAPES[args.shape],
        num_hidden_layers=24,
        # Tied random weights would repeat the last token for ever, which drafts guess every time.
        tie_word_embeddings=False,
        vocab_size=len(tokenizer),
        max_position_embeddings=8192,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(args.folder)
    tokenizer.save_pretrained(args.folder)
