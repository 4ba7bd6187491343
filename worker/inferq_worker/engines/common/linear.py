"""Faster matrix products on x86: weights held in 16 bits, arithmetic in 32."""

from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

_HALF_TYPES = (torch.bfloat16, torch.float16)
_SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_FLOAT16_MAX = torch.finfo(torch.float16).max


class HalfWeightLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.bias = None if bias is None else bias.detach().float()
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight.float(), self.bias)

    def forward(self, rows: Tensor) -> Tensor:
        product: Tensor = torch.ops.quantized.linear_dynamic_fp16.default(rows, self._packed)
        return product

    @cached_property
    def weight(self) -> Tensor:
        """For the few models that read a layer's matrix themselves."""
        return self.unpack()[0]

    def unpack(self) -> tuple[Tensor, Tensor | None]:
        weight, bias = torch.ops.quantized.linear_unpack_fp16(self._packed)
        return weight, bias


class HalfEmbedding(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        # Not a parameter, which the model would widen. A copy lets go of the checkpoint's file.
        self.weight = weight.detach().clone()
        # transformers reads a model's device and number type off a parameter, and some are left with no other.
        self.empty = nn.Parameter(torch.empty(0), requires_grad=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.weight[tokens].float()


def can_pack(weight: Tensor) -> bool:
    """Whether this processor has the kernel, and the weights are 16-bit numbers that it can hold."""
    return "fbgemm" in torch.backends.quantized.supported_engines and fits_float16(weight)


def fits_float16(weight: Tensor) -> bool:
    if not weight.is_floating_point() or weight.element_size() < 2:
        return False
    sixteen_bits = weight.element_size() == 2 or any(weight.equal(weight.to(d).float()) for d in _HALF_TYPES)
    return sixteen_bits and all(abs(float(end)) < _FLOAT16_MAX for end in weight.aminmax())


class Joined(nn.Module):
    """Layers that a model applies to one input, as one product. The first to be called computes it for all."""

    def __init__(self, linears: list[nn.Linear]) -> None:
        super().__init__()
        bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])
        self.product = HalfWeightLinear(torch.cat([linear.weight for linear in linears]), bias)
        self.widths = [linear.out_features for linear in linears]
        self._parts: dict[int, tuple[Tensor, Tensor]] = {}

    def part(self, index: int, rows: Tensor) -> Tensor:
        if index not in self._parts or self._parts[index][0] is not rows:
            parts = self.product(rows).split_with_sizes(self.widths, -1)
            self._parts.update(enumerate((rows, part) for part in parts))
        return self._parts.pop(index)[1]


class _Part(nn.Module):
    def __init__(self, joined: Joined, index: int) -> None:
        super().__init__()
        self.forward = partial(joined.part, index)


def pack_linears(model: Any) -> None:
    """Replace the linear layers that can be packed, a few at a time to bound memory."""
    for module in [module for module in model.modules() if type(module) is not nn.Linear]:
        linears = {name: m for name, m in module.named_children() if type(m) is nn.Linear and can_pack(m.weight)}
        for names in _SAME_INPUT:
            group = [linears[name] for name in names if name in linears]
            if len(group) == len(names) and len({(m.in_features, m.bias is None) for m in group}) == 1:
                module.joined = Joined([linears.pop(name) for name in names])
                for index, name in enumerate(names):
                    setattr(module, name, _Part(module.joined, index))
        for name, linear in linears.items():
            setattr(module, name, HalfWeightLinear(linear.weight, linear.bias))
