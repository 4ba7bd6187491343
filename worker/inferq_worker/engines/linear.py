"""Faster matrix products on x86: weights held in 16 bits, arithmetic in 32."""

from typing import Any

import torch
from torch import Tensor, nn

_HALF_TYPES = (torch.bfloat16, torch.float16)
_FLOAT16_MAX = torch.finfo(torch.float16).max


class HalfWeightLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight.float(), None if bias is None else bias.float())

    def forward(self, rows: Tensor) -> Tensor:
        product: Tensor = torch.ops.quantized.linear_dynamic_fp16.default(rows, self._packed)
        return product


def can_pack(weight: Tensor) -> bool:
    """Whether this processor has the kernel, and the weights are 16-bit numbers that it can hold."""
    if "fbgemm" not in torch.backends.quantized.supported_engines:
        return False
    sixteen_bits = weight.element_size() == 2 or any(weight.equal(weight.to(d).float()) for d in _HALF_TYPES)
    return sixteen_bits and bool(weight.abs().max() < _FLOAT16_MAX)


def pack_linears(model: Any) -> None:
    """Replace the linear layers that can be packed, one at a time to bound memory."""
    for name in [name for name, module in model.named_modules() if type(module) is nn.Linear]:
        linear = model.get_submodule(name)
        if can_pack(linear.weight):
            model.set_submodule(name, HalfWeightLinear(linear.weight, linear.bias))
