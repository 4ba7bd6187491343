"""A FLUX.2 klein checkpoint of 11 MB with random weights. It draws coloured noise, the same for the same seed."""

import numpy as np
from safetensors.numpy import save_file

WIDTH = 128
TEXT_WIDTH = 8


def save_checkpoint(path, fill=None):
    """`fill` gives a value to every element of the tensors whose names end in its keys."""
    tensors = {f"model.diffusion_model.{name}": shape for name, shape in _transformer()}
    tensors |= {f"text_encoders.llm.{name}": shape for name, shape in _text_encoder()}
    tensors |= {f"first_stage_model.{name}": shape for name, shape in _vae()}
    return _save(path, tensors, fill or {})


def save_parts(folder):
    """The same weights as a file for each part."""
    parts = {"diffusion": _transformer(), "llm": _text_encoder(), "vae": _vae()}
    random = np.random.default_rng(0)
    return {name: _save(folder / f"{name}.safetensors", dict(shapes), {}, random) for name, shapes in parts.items()}


def _save(path, shapes, fill, random=None):
    random = random or np.random.default_rng(0)
    tensors = {}
    for name, shape in shapes.items():
        if len(shape) > 1:
            values = random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        else:
            values = np.zeros(shape) if name.endswith("bias") else np.ones(shape)
        for ending, value in fill.items():
            if name.endswith(ending):
                values[...] = value
        tensors[name] = values.astype(np.float16)
    save_file(tensors, path)
    return path


def _transformer():
    # Outputs and inputs, in units of WIDTH.
    linears = {
        "img_in": (1, 1),
        "time_in.in_layer": (1, 2),
        "time_in.out_layer": (1, 1),
        "single_stream_modulation.lin": (3, 1),
        "single_blocks.0.linear1": (9, 1),
        "single_blocks.0.linear2": (1, 4),
        "final_layer.linear": (1, 1),
        "final_layer.adaLN_modulation.1": (2, 1),
    }
    for stream in ("img", "txt"):
        linears[f"double_stream_modulation_{stream}.lin"] = (6, 1)
        for name, units in {"attn.qkv": (3, 1), "attn.proj": (1, 1), "mlp.0": (6, 1), "mlp.2": (1, 3)}.items():
            linears[f"double_blocks.0.{stream}_{name}"] = units
    yield "txt_in.weight", (WIDTH, TEXT_WIDTH)
    for name, (outputs, inputs) in linears.items():
        yield f"{name}.weight", (outputs * WIDTH, inputs * WIDTH)
    for attention in ("double_blocks.0.img_attn", "double_blocks.0.txt_attn", "single_blocks.0"):
        for side in ("query", "key"):
            yield f"{attention}.norm.{side}_norm.scale", (WIDTH,)


def _text_encoder():
    """The library fixes Qwen3's vocabulary and its heads: 32 for queries and 8 for keys, each 128 wide."""
    yield "model.embed_tokens.weight", (151936, TEXT_WIDTH)
    yield "model.norm.weight", (TEXT_WIDTH,)
    layer = {f"self_attn.{name}_proj": (heads * 128, TEXT_WIDTH) for name, heads in {"q": 32, "k": 8, "v": 8}.items()}
    layer["self_attn.o_proj"] = (TEXT_WIDTH, 32 * 128)
    layer |= {f"self_attn.{name}_norm": (128,) for name in "qk"}
    layer |= {f"mlp.{name}_proj": (TEXT_WIDTH, TEXT_WIDTH) for name in ("gate", "up", "down")}
    layer |= {f"{name}_layernorm": (TEXT_WIDTH,) for name in ("input", "post_attention")}
    for name, shape in layer.items():
        yield f"model.layers.0.{name}.weight", shape


def _vae():
    channels = 128
    yield from _layer("post_quant_conv", 32, 32, 1, 1)
    yield from _layer("decoder.conv_in", channels, 32, 3, 3)
    for block in (1, 2):
        yield from _residual(f"decoder.mid.block_{block}", channels, channels)
    yield from _layer("decoder.mid.attn_1.norm", channels)
    for name in ("q", "k", "v", "proj_out"):
        yield from _layer(f"decoder.mid.attn_1.{name}", channels, channels, 1, 1)
    for level, outputs in {3: 128, 2: 128, 1: 64, 0: 32}.items():
        for block in range(3):
            yield from _residual(f"decoder.up.{level}.block.{block}", outputs, channels)
            channels = outputs
        if level:
            yield from _layer(f"decoder.up.{level}.upsample.conv", channels, channels, 3, 3)
    yield from _layer("decoder.norm_out", channels)
    yield from _layer("decoder.conv_out", 3, channels, 3, 3)


def _residual(name, outputs, inputs):
    for number, channels in ((1, inputs), (2, outputs)):
        yield from _layer(f"{name}.norm{number}", channels)
        yield from _layer(f"{name}.conv{number}", outputs, channels, 3, 3)
    if outputs != inputs:
        yield from _layer(f"{name}.nin_shortcut", outputs, inputs, 1, 1)


def _layer(name, *shape):
    yield f"{name}.weight", shape
    yield f"{name}.bias", shape[:1]
