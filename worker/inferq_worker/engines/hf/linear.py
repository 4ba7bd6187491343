"""Faster matrix products on x86: weights held in 16 bits, arithmetic in 32."""

from typing import Any

import torch
from torch import Tensor, nn

_HALF_TYPES = (torch.bfloat16, torch.float16)
_FLOAT16_MAX = torch.finfo(torch.float16).max


class HalfWeightLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        bias = None if linear.bias is None else linear.bias.float()
        self._packed = torch.ops.quantized.linear_prepack_fp16(linear.weight.float(), bias)

    def forward(self, rows: Tensor) -> Tensor:
        product: Tensor = torch.ops.quantized.linear_dynamic_fp16.default(rows, self._packed)
        return product


def pack_linears(model: Any) -> None:
    """Replace the linear layers whose weights are 16-bit numbers, one at a time to bound memory."""
    if "fbgemm" not in torch.backends.quantized.supported_engines:
        return
    for name in [name for name, module in model.named_modules() if type(module) is nn.Linear]:
        linear = model.get_submodule(name)
        weight = linear.weight
        sixteen_bits = weight.element_size() == 2 or any(weight.equal(weight.to(d).float()) for d in _HALF_TYPES)
        if sixteen_bits and weight.abs().max() < _FLOAT16_MAX:
            model.set_submodule(name, HalfWeightLinear(linear))
