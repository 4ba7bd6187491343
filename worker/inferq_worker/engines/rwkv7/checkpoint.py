"""Reads a `.pth` file, and hands out its weights on the device and in the type that the model runs in."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from inferq_shared.errors import InferqError, describe
from inferq_worker.engines.packed.linear import PackedLinear, can_pack

Layer = Callable[[Tensor], Tensor]

# Training code saves these, though no version of the model uses them.
_UNUSED = re.compile(r"blocks\.(0\.att\.v[012]|\d+\.ln0\.\w+)")


class Checkpoint:
    def __init__(self, path: Path, device: torch.device, dtype: torch.dtype, packs: bool) -> None:
        """With `packs`, 16-bit matrices are packed for the CPU's integer products."""
        self._packs = packs
        self.device = device
        self.dtype = dtype
        self._name = path.name
        try:
            weights = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except Exception as error:
            # The rest of torch's message advises turning `weights_only` off.
            reason = describe(error).split(". ")[0]
            raise InferqError(f"{path.name} is damaged, or holds something other than weights. {reason}") from None
        if not isinstance(weights, dict) or "blocks.0.att.r_k" not in weights:
            raise InferqError(f"{path.name} is not an RWKV-7 checkpoint. Earlier versions of RWKV can run as GGUF.")
        self._unread: dict[str, Tensor] = weights
        self.layers = len({name.split(".")[1] for name in weights if name.startswith("blocks.")})
        self.heads, self.head_size = weights["blocks.0.att.r_k"].shape

    def table(self, name: str) -> Tensor:
        """In the file's own type, since a step converts only the rows that it looks up."""
        return self._take(name).to(self.device, copy=True)

    def vector(self, name: str) -> Tensor:
        return self._place(self._take(name).flatten())

    def norm(self, name: str) -> Layer:
        weight, bias = self.vector(f"{name}.weight"), self.vector(f"{name}.bias")
        return partial(functional.layer_norm, normalized_shape=weight.shape, weight=weight, bias=bias)

    def linear(self, name: str) -> Layer:
        # Low-rank factors are stored as inputs by outputs, and `.weight` matrices the other way round.
        weight = self._take(name) if name.endswith(".weight") else self._take(name).T.contiguous()
        if self._packs and can_pack(weight):
            from inferq_worker.engines.kernels.packing import pack

            return PackedLinear(pack([weight])).forward
        return partial(functional.linear, weight=self._place(weight))

    def refuse_leftovers(self) -> None:
        """A variant with more parts, such as DeepEmbed, would run without them and answer wrongly."""
        if extra := sorted(name for name in self._unread if not _UNUSED.fullmatch(name)):
            raise InferqError(f"{self._name} is a variant of RWKV-7 that this engine cannot run: it has {extra[0]}.")

    def _take(self, name: str) -> Tensor:
        if name not in self._unread:
            raise InferqError(f"{self._name} lacks one of RWKV-7's weights: {name}.")
        return self._unread.pop(name).detach()

    def _place(self, weight: Tensor) -> Tensor:
        # A view of the mapped file would crash the worker if the file were overwritten.
        return weight.to(self.device, self.dtype, copy=True)
