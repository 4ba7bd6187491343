"""The llama-cpp engine's subjects."""

import json
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import llama_cpp
import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

from inferq_shared.settings import ModelSettings
from inferq_worker.engines.loading import load_model
from inferq_worker.machine.placement import Share
from llama_source import CACHE, gguf, source
from subjects.hf import GQA, MIXED, save_tiny
from subjects.subject import Subject
from workloads import SMALLEST_MODEL

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TINY = {
    "llama": ("llama", GQA),
    "gemma3": ("gemma3_text", {**GQA, **MIXED, "query_pre_attn_scalar": 16}),
    "lfm2": ("lfm2", {**GQA, "layer_types": ["conv", "full_attention"]}),
    "mamba": ("mamba", {}),
}


def smollm2_file():
    # With quantised weights llama.cpp also rounds activations to 8 bits, which would hide small mistakes.
    return gguf(SMALLEST_MODEL, "f16")


def smolvlm_files():
    """The model and its mmproj."""
    return gguf(SMOLVLM, "f16"), gguf(SMOLVLM, "f16", "--mmproj")


def tiny_file(name):
    if (path := CACHE / f"tiny-{name}-f32.gguf").exists():
        return path
    model_type, options = TINY[name]
    with tempfile.TemporaryDirectory() as scratch:
        save_tiny(Path(scratch) / f"tiny-{name}", model_type, **options)
        return gguf(f"{scratch}/tiny-{name}", "f32")


def tiny_split_folder():
    """The tiny llama again, in several files."""
    if not (folder := CACHE / "tiny-llama-split").exists():
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            save_tiny(scratch, "llama", **GQA)
            (parts := Path(scratch) / "parts").mkdir()
            options = ["--outtype", "f32", "--split-max-tensors", "8", "--outfile", parts / "tiny.gguf"]
            converter = source() / "convert_hf_to_gguf.py"
            subprocess.run([sys.executable, converter, scratch, *options], check=True, capture_output=True)
            parts.rename(folder)
    return folder


def tiny_vision_files(name):
    """A random model and its mmproj: "qwen2_vl" has M-RoPE, and in "gemma3" a tile's tokens all see each other."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / f"tiny-vision-{name}"
        if not (CACHE / f"{folder.name}-f32--mmproj.gguf").exists():
            _save_tiny_vision(folder, name)
        return gguf(str(folder), "f32"), gguf(str(folder), "f32", "--mmproj")


def _save_tiny_vision(folder, name):
    text = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.1, **GQA}
    text |= {"vocab_size": 49152, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
    if name == "qwen2_vl":
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
        vision = {"depth": 3, "embed_dim": 64, "hidden_size": 64, "num_heads": 2}
    else:
        text |= {**MIXED, "query_pre_attn_scalar": 16}
        vision = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
        vision |= {"image_size": 448, "patch_size": 14}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, text_config=text, vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.1)
    model.save_pretrained(folder)
    # The converter knows the tower's weights by the names that released checkpoints have.
    weights = load_file(folder / "model.safetensors")
    renamed = {key.replace("vision_tower.", "vision_tower.vision_model."): value for key, value in weights.items()}
    save_file(renamed, folder / "model.safetensors")
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download(SMALLEST_MODEL, file), folder / file)
    processor = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "image_seq_length": 64}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))


def load_gguf(path, cache_bytes=2**27, **options):
    """On one thread: llama.cpp's threads spin while they wait, and crawl beside any other work."""
    settings = ModelSettings(source=str(path), engine="llama-cpp", **{"slots": 8, "device": "cpu", **options})
    return load_model(settings, Share(1, cache_bytes))


class LlamaSubject(Subject):
    def assert_greedy(self, prompt, answer):
        """Each token is the library's best, or ties with it to within the rounding that `tolerance` allows."""
        rows = self.reference_greedy(prompt, answer)
        shortfalls = rows.max(axis=1) - rows[np.arange(len(answer)), answer]
        assert (shortfalls <= 2 * self.tolerance * np.sqrt(np.mean(rows**2, axis=1))).all()


def with_llama_class(path, tolerance, **options):
    """The reference is the package's own class, which runs one sequence, without flash attention."""
    model = load_gguf(path, **options)
    reference = llama_cpp.Llama(str(path), n_ctx=512, n_threads=1, n_threads_batch=1, verbose=False)

    def logits_after(tokens):
        reference.eval(tokens)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(reference.ctx, -1), (reference.n_vocab(),)).copy()

    def logits(tokens):
        reference.reset()
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(reference.ctx), True)
        return logits_after(tokens)

    def logits_along(prompt, answer):
        return np.array([logits(prompt), *(logits_after([token]) for token in answer[:-1])])

    return LlamaSubject(model, logits, logits_along, tolerance=tolerance)


def tiny(name, tolerance):
    # Batches this small cut most of the suite's steps in several.
    return with_llama_class(tiny_file(name), tolerance, step_tokens=100)


# Keys and values are kept in 16 bits, so sums taken in another order can move them by 2**-11, or 5e-4, in each
# layer that has attention.
SUBJECTS = {
    "gguf-smollm2": lambda: with_llama_class(smollm2_file(), 3e-3),
    "gguf-gemma3-windows": partial(tiny, "gemma3", 1e-3),
    "gguf-lfm2-hybrid": partial(tiny, "lfm2", 1e-3),
    "gguf-mamba-recurrent": partial(tiny, "mamba", 1e-4),
}
