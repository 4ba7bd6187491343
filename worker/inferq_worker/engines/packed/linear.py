"""Layers whose weights are packed for the CPU's integer products. They take and give float32."""

from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from inferq_worker.engines import kernels
from inferq_worker.engines.packed.files import PackedFiles

if TYPE_CHECKING:
    from inferq_worker.engines.kernels.packing import PackedWeights

_HALF_TYPES = (torch.bfloat16, torch.float16)
_SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


class PackedLinear(nn.Module):
    def __init__(self, packed: "PackedWeights", bias: Tensor | None = None) -> None:
        """The bias is packed too. It is here for the few models that read it themselves."""
        super().__init__()
        self.packed, self.bias = packed, None if bias is None else bias.detach().float()

    def forward(self, rows: Tensor) -> Tensor:
        return self.packed.multiply(rows.reshape(-1, rows.shape[-1])).view(*rows.shape[:-1], self.packed.outputs)

    @cached_property
    def weight(self) -> Tensor:
        """For the few models that read a layer's matrix themselves."""
        return self.packed.unpack(torch.arange(self.packed.outputs))


class HalfEmbedding(nn.Module):
    def __init__(self, weight: Tensor, head: PackedLinear | None) -> None:
        """A table that is tied to the output head reads that, and takes no memory of its own."""
        super().__init__()
        if not head:
            # Not a parameter, which the model would widen. A copy lets go of the checkpoint's file.
            vars(self)["weight"] = weight.detach().clone()
        self._look_up = (lambda tokens: head.packed.unpack(tokens)) if head else self.weight.__getitem__
        # transformers reads a model's device and number type off a parameter, and some are left with no other.
        self.empty = nn.Parameter(torch.empty(0), requires_grad=False)
        self._rows = len(weight)

    def forward(self, tokens: Tensor) -> Tensor:
        return self._look_up(tokens.flatten()).float().reshape(*tokens.shape, -1)

    @cached_property
    def weight(self) -> Tensor:
        """For the few models that read a tied table themselves."""
        return self.forward(torch.arange(self._rows))


def can_pack(weight: Tensor) -> bool:
    return has_sixteen_bits(weight) and kernels.usable("products")


def has_sixteen_bits(weight: Tensor) -> bool:
    """Whether its numbers are those of a 16-bit checkpoint, whatever type holds them now."""
    if weight.dtype == torch.float32:
        return any(weight.equal(weight.to(dtype).float()) for dtype in _HALF_TYPES)
    return weight.dtype in _HALF_TYPES


class Joined(nn.Module):
    """Layers that a model applies to one input, as one product. The first to be called computes it for all."""

    def __init__(self, product: PackedLinear, widths: list[int]) -> None:
        super().__init__()
        self.product, self.widths = product, widths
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


def pack_linears(model: Any, files: PackedFiles, every: bool) -> None:
    """Replace the linear layers whose weights have 16 bits, or `every` one."""
    for path, module in [(path, module) for path, module in model.named_modules() if type(module) is not nn.Linear]:
        linears = {n: m for n, m in module.named_children() if type(m) is nn.Linear and (every or can_pack(m.weight))}
        for names in _SAME_INPUT:
            group = [linears[name] for name in names if name in linears]
            if len(group) == len(names) and len({(m.in_features, m.bias is None) for m in group}) == 1:
                product = _packed([linears.pop(name) for name in names], files, f"{path}.{'+'.join(names)}")
                module.joined = Joined(product, [linear.out_features for linear in group])
                for index, name in enumerate(names):
                    setattr(module, name, _Part(module.joined, index))
        for name, linear in linears.items():
            setattr(module, name, _packed([linear], files, f"{path}.{name}".lstrip(".")))


def _packed(linears: list[nn.Linear], files: PackedFiles, name: str) -> PackedLinear:
    from inferq_worker.engines.kernels.packing import pack

    def make() -> "PackedWeights":
        return pack([torch.cat([m.weight for m in linears]) if len(linears) > 1 else linears[0].weight], bias)

    bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])
    return PackedLinear(files.get(name, make), bias)
