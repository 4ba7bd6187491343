"""Save a model of Qwen2.5-0.5B's shape, with random weights and SmolLM2's tokenizer: random_model.py FOLDER"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from workloads import SMALLEST_MODEL

if __name__ == "__main__":
    tokenizer = AutoTokenizer.from_pretrained(SMALLEST_MODEL)
    # As a Qwen2 model it would be given that family's tokenizer rules, which the GGUF converter then refuses.
    config = LlamaConfig(
        hidden_size=896,
        intermediate_size=4864,
        num_hidden_layers=24,
        num_attention_heads=14,
        num_key_value_heads=2,
        # Tied random weights would repeat the last token for ever, which drafts guess every time.
        tie_word_embeddings=False,
        vocab_size=len(tokenizer),
        max_position_embeddings=8192,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(sys.argv[1])
    tokenizer.save_pretrained(sys.argv[1])
