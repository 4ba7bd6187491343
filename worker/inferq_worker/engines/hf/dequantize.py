"""Reads a quantised checkpoint as an ordinary one.

Each matrix is decoded under its name on disk, before transformers renames it or stacks a mixture's experts. So every
format works with every architecture, and the model has plain layers that can be packed.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.modeling_utils import load_state_dict

from inferq_shared.errors import InferqError

Tensors = dict[str, Tensor]
# Each quantised matrix's name, and a function that decodes it.
Matrices = Iterator[tuple[str, Callable[[], Tensor]]]
# It takes their tensors out of the checkpoint's.
Decoder = Callable[[Tensors], Matrices]

# Where each of a word's eight columns lies in it.
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]


class _Deferred:
    """transformers indexes each tensor as it loads it, as it does a file's. So only a few are in 32 bits at once."""

    def __init__(self, decode: Callable[[], Tensor]) -> None:
        self._decode = decode

    def __getitem__(self, index: Any) -> Tensor:
        return self._decode()[index].contiguous()


def dequantize(files: Iterable[Path], decoder: Decoder) -> dict[str, Any]:
    """A state dict for `from_pretrained`."""
    tensors = {name: tensor for file in files for name, tensor in load_state_dict(str(file)).items()}
    decoded = {name: _Deferred(decode) for name, decode in decoder(tensors)}
    # A plain cast of these would load without an error, and answer wrongly.
    if left := [name for name, tensor in tensors.items() if _is_float8(tensor) or name.endswith(".act.scales")]:
        raise InferqError(f"The checkpoint is quantised in a way that inferq cannot read: it has {left[0]}.")
    return {**tensors, **decoded}


def fp8(config: Mapping[str, Any]) -> Decoder:
    def decoder(tensors: Tensors) -> Matrices:
        for suffix in ("_scale_inv", "_scale"):
            for name in _stems(tensors, suffix):
                if name in tensors and _is_float8(tensors[name]):
                    weight, scales = tensors.pop(name), tensors.pop(name + suffix)
                    yield name, partial(_decode_fp8, weight, scales, config.get("weight_block_size"))

    return decoder


def _decode_fp8(weight: Tensor, scales: Tensor, block: list[int] | None) -> Tensor:
    """There is a scale for the whole matrix, for each row, or for each block. The last blocks may be partial."""
    # Bytes are exponents, with float32's bias.
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    scales = scales.reshape(*scales.shape, *[1] * (weight.ndim - scales.ndim))
    for axis in (-2, -1):
        size, count = weight.shape[axis], scales.shape[axis]
        if 1 < count < size:
            scales = scales.repeat_interleave(block[axis] if block else size // count, axis).narrow(axis, 0, size)
    return weight.float() * scales


def mxfp4(_: Mapping[str, Any]) -> Decoder:
    def decoder(tensors: Tensors) -> Matrices:
        for name in _stems(tensors, "_blocks"):
            yield name, partial(convert_moe_packed_tensors, *_take(tensors, name, "_blocks", "_scales"))

    return decoder


def awq(config: Mapping[str, Any]) -> Decoder:
    layout = str(config.get("version") or config.get("format") or "gemm").lower()
    if (layout, config.get("bits", 4)) != ("gemm", 4) or config.get("backend") == "llm-awq":
        raise ValueError("only the 4-bit GEMM layout can be read")

    def decoder(tensors: Tensors) -> Matrices:
        for layer in _stems(tensors, ".qweight"):
            yield f"{layer}.weight", partial(_decode_awq, *_take(tensors, layer, ".qweight", ".qzeros", ".scales"))

    return decoder


def _decode_awq(packed: Tensor, packed_zeros: Tensor, scales: Tensor) -> Tensor:
    """All three are inputs, or groups of inputs, by outputs."""
    values, zeros = (_unpack(words, 4).unflatten(1, (-1, 8))[..., _AWQ_ORDER] for words in (packed, packed_zeros))
    groups: Tensor = values.flatten(1).unflatten(0, (len(scales), -1)).float()
    return groups.sub_(zeros.flatten(1)[:, None]).mul_(scales[:, None]).flatten(0, 1).T


def gptq(config: Mapping[str, Any]) -> Decoder:
    layout = config.get("checkpoint_format") or config.get("format") or "gptq"
    if layout not in ("gptq", "gptq_v2") or config.get("is_marlin_format"):
        raise ValueError("only the layouts gptq and gptq_v2 can be read")

    def decoder(tensors: Tensors) -> Matrices:
        for layer in _stems(tensors, ".qweight"):
            packed, zeros, scales = _take(tensors, layer, ".qweight", ".qzeros", ".scales")
            groups = tensors.pop(f"{layer}.g_idx", None)
            yield f"{layer}.weight", partial(_decode_gptq, packed, zeros, scales, groups, layout == "gptq")

    return decoder


def _decode_gptq(packed: Tensor, packed_zeros: Tensor, scales: Tensor, groups: Tensor | None, v1: bool) -> Tensor:
    """Values are packed along the inputs, and zero points along the outputs. `groups` gives each input's group."""
    # Layers may differ in their number of bits.
    bits = 8 * packed_zeros[0].nbytes // scales.shape[1]
    values, zeros = _unpack(packed.T, bits), _unpack(packed_zeros, bits)
    if v1 and 32 % bits:
        zeros = (zeros + 1) % 2**bits
    elif v1:
        # Version 1 subtracts 1 from each zero point of a whole word at once, so a 0 borrows from its neighbour.
        zeros = _unpack(packed_zeros.view(torch.int32) + (2**32 - 1) // (2**bits - 1), bits)
    if groups is None:
        groups = torch.arange(len(scales)).repeat_interleave(values.shape[1] // len(scales))
    return values.T[: len(groups)].float().sub_(zeros[groups]).mul_(scales[groups]).T


def compressed_tensors(config: Mapping[str, Any]) -> Decoder:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import QuantizationConfig
    from compressed_tensors.utils.match import match_name

    transforms = (config.get("transform_config") or {}).get("config_groups", {}).values()
    if any(step["location"] not in ("weight_input", "weight_output") for t in transforms for step in t["apply"]):
        raise ValueError("it rotates activations as it runs")
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise ValueError("it is stored sparse")
    known = {name: value for name, value in config.items() if name in QuantizationConfig.model_fields}
    parsed: Any = QuantizationConfig.model_validate({"config_groups": {}, **known})
    schemes = [scheme for scheme in parsed.config_groups.values() if scheme.weights]

    def scheme_of(layer: str) -> Any:
        """A target that names the layer prevails over one that names a class."""
        named = (s for s in schemes if any(match_name(layer, target) for target in s.targets))
        return next(named, None) or next((s for s in schemes if any(map(str.isidentifier, s.targets))), schemes[0])

    def decode(scheme: Any, parts: Tensors) -> Tensor:
        layout = scheme.format or (parsed.format != "mixed-precision" and parsed.format)
        compressor = BaseCompressor.get_value_from_registry(layout or infer_module_format(torch.nn.Linear, scheme))
        weight: Tensor = compressor.decompress(parts, scheme)["weight"]
        return weight

    def decoder(tensors: Tensors) -> Matrices:
        for layer, parts in _take_layers(tensors, ".weight_scale").items():
            yield f"{layer}.weight", partial(decode, scheme_of(layer), parts)

    return decoder


def bitsandbytes(_: Mapping[str, Any]) -> Decoder:
    from bitsandbytes.functional import QuantState, dequantize_4bit, int8_vectorwise_dequant

    def decode_4bit(parts: Tensors) -> Tensor:
        weight: Tensor = dequantize_4bit(parts.pop("weight"), QuantState.from_dict(parts, torch.device("cpu")))
        return weight

    def decoder(tensors: Tensors) -> Matrices:
        for layer, parts in _take_layers(tensors, ".weight.absmax").items():
            yield f"{layer}.weight", partial(decode_4bit, parts)
        for layer in _stems(tensors, ".SCB"):
            tensors.pop(f"{layer}.weight_format", None)
            yield f"{layer}.weight", partial(int8_vectorwise_dequant, *_take(tensors, layer, ".weight", ".SCB"))

    return decoder


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Each row is a stream of fields, lowest bit first. A field may straddle two bytes."""
    data = words.flatten().view(torch.uint8).view(len(words), -1)
    if not 8 % bits:
        return torch.stack([(data >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], -1).flatten(1)
    pairs: Tensor = data.int() | (data.roll(-1, 1).int() << 8)
    starts = torch.arange(0, 8 * data.shape[1] - bits + 1, bits, dtype=torch.int32)
    fields: Tensor = (pairs[:, starts // 8] >> (starts % 8)) & (2**bits - 1)
    return fields


def _is_float8(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() == 1


def _stems(tensors: Tensors, suffix: str) -> list[str]:
    return [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]


def _take(tensors: Tensors, stem: str, *suffixes: str) -> list[Tensor]:
    if missing := [stem + suffix for suffix in suffixes if stem + suffix not in tensors]:
        raise InferqError(f"The checkpoint lacks {missing[0]}.")
    return [tensors.pop(stem + suffix) for suffix in suffixes]


def _take_layers(tensors: Tensors, suffix: str) -> dict[str, Tensors]:
    """For each layer that has `suffix`, its weight and that weight's parts, such as weight_scale or weight.absmax."""
    layers: dict[str, Tensors] = {layer: {} for layer in _stems(tensors, suffix)}
    for name in list(tensors):
        if (layer := name.rpartition(".weight")[0]) in layers:
            layers[layer][name.removeprefix(f"{layer}.")] = tensors.pop(name)
    return layers
