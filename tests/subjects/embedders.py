"""Tiny embedders and cross-encoders, in sentence-transformers' layout."""

import json
import string

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

from inferq_shared.settings import ModelSettings
from inferq_worker.embedding.planner import Planner
from inferq_worker.engines.loading import load_model
from inferq_worker.machine.placement import Share
from llama_source import gguf

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase, *",.:"]
WORDS += [f"##{letter}" for letter in string.ascii_lowercase]
TEXTS = ["a b", "the quick brown fox jumps over the lazy dog, twice.", "z", "some words of a middling length"]


def save_trunk(folder, model_type="bert", auto=transformers.AutoModel, **options):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"initializer_range": 0.1, "max_position_embeddings": 128, "vocab_size": len(WORDS), "pad_token_id": 1}
    sizes |= dict.fromkeys(["bos_token_id", "cls_token_id"], 2) | dict.fromkeys(["eos_token_id", "sep_token_id"], 3)
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(model_type, **sizes | options)).eval()
    model.save_pretrained(folder)
    types = ["token_type_ids"] if getattr(model.config, "type_vocab_size", 1) > 1 else []
    vocabulary = {word: token for token, word in enumerate(WORDS)}
    tokenizer = transformers.BertTokenizer(vocabulary, model_input_names=["input_ids", *types, "attention_mask"])
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def save_cross_encoder(folder, model_type="bert", **options):
    return save_trunk(folder, model_type, transformers.AutoModelForSequenceClassification, num_labels=1, **options)


def save_modules(folder, *later, **pooling):
    """`later` are the names of the modules after pooling."""
    names = ["Transformer", "Pooling", *later]
    paths = [f"{place}_{name}" if place else "" for place, name in enumerate(names)]
    modules = [
        {"path": path, "type": f"sentence_transformers.models.{name}"} for path, name in zip(paths, names, strict=True)
    ]
    write(folder / "modules.json", modules)
    write(folder / "1_Pooling/config.json", pooling or {"pooling_mode_mean_tokens": True})


def write(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def load(source, **settings):
    return load_model(ModelSettings(source=str(source), device="cpu", **settings), Share(1, 2**26))


def outputs(model, **body):
    return model.compute(list(Planner(model, {}).plan(body).inputs.values()))


@torch.inference_mode()
def stock(model, tokenizer, *texts, **options):
    """One input alone, so that nothing is padded or packed."""
    return model(**tokenizer(*texts, return_tensors="pt", **options))


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def minilm_vectors(texts):
    model, tokenizer = (
        transformers.AutoModel.from_pretrained(MINILM),
        transformers.AutoTokenizer.from_pretrained(MINILM),
    )
    states = (stock(model, tokenizer, text, truncation=True, max_length=256).last_hidden_state for text in texts)
    return unit(np.stack([own[0].mean(0).numpy() for own in states]))


def minilm_gguf():
    return gguf(MINILM, "f16")


def tiny_cross_encoder_gguf(folder, token_types):
    """The file, and transformers' logits for "a query" with each of TEXTS."""
    folder = folder / f"tiny-cross-encoder-{token_types}"
    # The converter knows a vocabulary by how it splits a text.
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    model, _ = save_cross_encoder(folder, vocab_size=len(tokenizer), type_vocab_size=token_types, pad_token_id=0)
    tokenizer.save_pretrained(folder)
    # It drops BERT's pooler, and keeps the same layer under RoBERTa's name.
    weights = {name.replace("bert.pooler.", "classifier."): weight for name, weight in model.state_dict().items()}
    save_file(weights, folder / "model.safetensors")
    logits = [stock(model, tokenizer, "a query", text, return_token_type_ids=False).logits.item() for text in TEXTS]
    return gguf(str(folder), "f32"), logits
