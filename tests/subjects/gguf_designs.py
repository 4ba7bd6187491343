"""Random GGUF files of designs that transformers lacks, written tensor by tensor as llama.cpp reads them.

Each has its real picture size, and so its real number of tokens for a picture.
"""

import sys

import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

from llama_source import source

WIDTH, HIDDEN, TOWER, PATCH = 128, 96, 32, 14
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\n' }}"
)


def write_gguf(path, architecture, metadata, shapes=None):
    sys.path.append(library := str(source() / "gguf-py"))
    import gguf

    sys.path.remove(library)
    writer, random = gguf.GGUFWriter(path, architecture), np.random.default_rng(0)
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    adders[np.int32] = writer.add_int32
    for key, value in metadata.items():
        adders.get(type(value), writer.add_array)(key, value)
    for name, shape in (shapes or {}).items():
        values = random.standard_normal(shape) / (np.sqrt(np.prod(shape[1:])) if shape[1:] else 10)
        is_gain = len(shape) == 1 and name.endswith("weight")
        writer.add_tensor(name, (values + is_gain).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def moondream(folder):
    """Phi-1.5 under a SigLIP tower and a two-layer projector. Its files hold no chat template."""
    block = _layer("attn_norm", WIDTH) | _layer("attn_qkv", 3 * WIDTH, WIDTH) | _layer("attn_output", WIDTH, WIDTH)
    block |= _layer("ffn_up", HIDDEN, WIDTH) | _layer("ffn_down", WIDTH, HIDDEN)
    vocabulary = _bpe("gpt-2", ["<|endoftext|>"])
    biases = {"output_norm.bias": (WIDTH,), "output.bias": (len(vocabulary["tokenizer.ggml.tokens"]),)}
    text = _text(folder, "phi2", vocabulary | {"phi2.rope.dimension_count": 32}, block, biases)
    projector = _layer("mm.0", HIDDEN, TOWER) | _layer("mm.2", WIDTH, HIDDEN)
    return text, _mmproj(folder, "mlp", 378, 27 * 27, projector)


def minicpm_v(folder):
    """Version 2.6: Qwen2 under a SigLIP tower and a resampler. A large picture is an overview and slices."""
    metadata = _bpe("qwen2", ["<|im_start|>", "<image>", "</image>", "<slice>", "</slice>", "<|im_end|>"])
    text = save_qwen2(folder, metadata | {"tokenizer.chat_template": CHATML})
    resampler = {"pos_embed_k": (4900, WIDTH), "query": (64, WIDTH), "kv.weight": (WIDTH, TOWER)}
    resampler["proj.weight"] = (WIDTH, WIDTH)
    for name in ("q", "k", "v", "out"):
        resampler |= _layer(f"attn.{name}", WIDTH, WIDTH)
    for name in ("q", "kv", "post"):
        resampler |= _layer(f"ln_{name}", WIDTH)
    projector = {f"resampler.{name}": shape for name, shape in resampler.items()}
    return text, _mmproj(folder, "resampler", 448, 70 * 70, projector, {"clip.minicpmv_version": np.int32(3)})


def cogvlm(folder):
    """Llama 2 with a second set of matrices for a picture's tokens. Its files hold no chat template."""
    block = {"attn_norm.weight": (WIDTH,), "ffn_norm.weight": (WIDTH,)}
    for attention, feed_forward in [("attn", "ffn"), ("vis_attn", "vis")]:
        block |= {f"{attention}_qkv.weight": (3 * WIDTH, WIDTH), f"{attention}_output.weight": (WIDTH, WIDTH)}
        block |= _gated(f"{feed_forward}_")
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    vocabulary = {"model": "llama", "tokens": tokens, "scores": [0.0] * len(tokens), "bos_token_id": 1}
    vocabulary |= {"eos_token_id": 2, "token_type": [2, 3, 3, *[6] * 256, 1]}
    text = _text(folder, "cogvlm", _prefixed("tokenizer.ggml.", vocabulary), block)
    projector = {"mm.model.fc.weight": (WIDTH, TOWER), **_layer("mm.post_fc_norm", WIDTH), **_gated("mm.")}
    projector |= {"v.boi": (1, WIDTH), "v.eoi": (1, WIDTH), "v.class_embd": (1, TOWER)}
    projector |= _layer("v.blk.0.attn_qkv", 3 * TOWER, TOWER) | _layer("v.blk.1.attn_qkv", 3 * TOWER, TOWER)
    return text, _mmproj(folder, "cogvlm", 490, 35 * 35 + 1, projector, attention=["out"])


def save_qwen2(folder, metadata):
    block = {"attn_norm.weight": (WIDTH,), "ffn_norm.weight": (WIDTH,), "attn_output.weight": (WIDTH, WIDTH)}
    for name in "qkv":
        block |= _layer(f"attn_{name}", WIDTH, WIDTH)
    return _text(folder, "qwen2", _bpe("qwen2", ["<|im_end|>"]) | metadata, block | _gated("ffn_"))


def _text(folder, architecture, metadata, block, others=None):
    sizes = {"context_length": 2048, "embedding_length": WIDTH, "feed_forward_length": HIDDEN, "block_count": 2}
    sizes |= {"attention.head_count": 2, "attention.layer_norm_epsilon": 1e-5, "attention.layer_norm_rms_epsilon": 1e-5}
    table = (len(metadata["tokenizer.ggml.tokens"]), WIDTH)
    shapes = {"token_embd.weight": table, "output.weight": table, "output_norm.weight": (WIDTH,), **(others or {})}
    shapes |= _prefixed("blk.0.", block) | _prefixed("blk.1.", block)
    return write_gguf(folder / "model.gguf", architecture, _prefixed(f"{architecture}.", sizes) | metadata, shapes)


def _mmproj(folder, kind, side, positions, projector, metadata=None, attention=("q", "k", "v", "out")):
    sizes = {"image_size": side, "patch_size": PATCH, "embedding_length": TOWER, "feed_forward_length": 2 * TOWER}
    sizes |= {"projection_dim": WIDTH, "block_count": 2, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    sizes |= {"attention.head_count": 1, "attention.layer_norm_epsilon": 1e-6}
    stated = {"clip.has_vision_encoder": True, "clip.projector_type": kind, "clip.use_gelu": True, **(metadata or {})}
    block = _layer("ln1", TOWER) | _layer("ln2", TOWER)
    block |= _layer("ffn_up", 2 * TOWER, TOWER) | _layer("ffn_down", TOWER, 2 * TOWER)
    for name in attention:
        block |= _layer(f"attn_{name}", TOWER, TOWER)
    shapes = {**_layer("v.patch_embd", TOWER, 3, PATCH, PATCH), "v.position_embd.weight": (positions, TOWER)}
    shapes |= _prefixed("v.blk.0.", block) | _prefixed("v.blk.1.", block) | projector
    return write_gguf(folder / "mmproj.gguf", "clip", stated | _prefixed("clip.vision.", sizes), shapes)


def _bpe(splitter, controls):
    """A token for each byte. The last control token begins and ends a text."""
    tokens = [*sorted(ByteLevel.alphabet()), "ĊĊ", *controls]
    vocabulary = {"model": "gpt2", "pre": splitter, "tokens": tokens, "merges": ["Ċ Ċ"]}
    vocabulary["token_type"] = [1] * 257 + [3] * len(controls)
    return _prefixed("tokenizer.ggml.", vocabulary | dict.fromkeys(["bos_token_id", "eos_token_id"], len(tokens) - 1))


def _gated(prefix):
    return _prefixed(
        prefix, {"gate.weight": (HIDDEN, WIDTH), "up.weight": (HIDDEN, WIDTH), "down.weight": (WIDTH, HIDDEN)}
    )


def _layer(name, *shape):
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def _prefixed(prefix, entries):
    return {prefix + name: value for name, value in entries.items()}
