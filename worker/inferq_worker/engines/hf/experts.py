"""A mixture's experts. On a CPU their weights stay in 16 bits, and each expert's tokens are multiplied as a group."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from inferq_worker.engines import kernels
from inferq_worker.engines.packed.files import PackedFiles
from inferq_worker.engines.packed.linear import has_sixteen_bits


class _Matrices:
    """One for each expert."""

    def __init__(self, weights: Tensor, biases: Tensor | None, files: PackedFiles, name: str) -> None:
        """Takes [experts, outputs, inputs]."""
        self._packed = None
        if kernels.usable("products"):
            from inferq_worker.engines.kernels.packing import pack

            self._packed = files.get(name, lambda: pack(list(weights), biases))
        else:
            # A copy lets go of the checkpoint's file.
            self._weights, self._biases = weights.clone(), None if biases is None else biases.float()

    def multiply(self, rows: Tensor, sources: Tensor, experts: Tensor, bounds: Tensor) -> Tensor:
        """Each of rows[sources] by its expert. They are sorted by expert, and expert e's start at bounds[e]."""
        if self._packed is not None:
            return self._packed.multiply(rows, sources, bounds)
        groups = zip(self._weights, pairwise(bounds.tolist()), strict=True)
        products = torch.cat([rows[sources[a:b]] @ matrix.float().T for matrix, (a, b) in groups if a < b])
        return products if self._biases is None else products.add_(self._biases[experts])


class _GroupedExperts:
    """Stands in for the forward pass of any module that follows transformers' interface for experts."""

    def __init__(self, module: Any, files: PackedFiles, path: str) -> None:
        self._module = module
        self._edges = torch.arange(len(module.down_proj) + 1)
        self._up, self._down = (self._take(name, files, path) for name in _matrix_names(module))

    def _take(self, name: str, files: PackedFiles, path: str) -> _Matrices:
        weights = getattr(self._module, name)
        delattr(self._module, name)
        biases = getattr(self._module, f"{name}_bias") if self._module.has_bias else None
        return _Matrices(weights.mT if self._module.is_transposed else weights, biases, files, f"{path}.{name}")

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        module = self._module
        experts, order = top_k_index.flatten().sort()
        sources, bounds = order // top_k_index.shape[-1], torch.searchsorted(experts, self._edges)
        inner = self._up.multiply(hidden_states, sources, experts, bounds)
        inner = module._apply_gate(inner) if module.has_gate else module.act_fn(inner)
        outputs = self._down.multiply(inner, torch.arange(len(inner)), experts, bounds)
        if getattr(module, "has_post_expert_norm", False):
            outputs = module._apply_post_expert_norm(outputs, experts)
        places = order.argsort().view(-1, top_k_index.shape[-1])
        weights = top_k_weights.reshape(places.shape).float()
        return functional.embedding_bag(places, outputs, mode="sum", per_sample_weights=weights)


def pack_experts(model: nn.Module, files: PackedFiles) -> None:
    paths = {module: path for path, module in model.named_modules()}
    for module in find_experts(model):
        if all(has_sixteen_bits(matrix) for name in _matrix_names(module) for matrix in getattr(module, name)):
            module.forward = _GroupedExperts(module, files, paths[module])


def quantize_experts(model: nn.Module, device: torch.device) -> None:
    """To 4 bits, moving one layer's to the device at a time. transformers quantises only nn.Linear."""
    from bitsandbytes.nn.parametrize import replace_parameter_4bit

    for module in find_experts(model):
        module.to(device)
        for name in _matrix_names(module):
            replace_parameter_4bit(module, name, quant_type="nf4")


def find_experts(model: nn.Module) -> list[nn.Module]:
    modules = [module for module in model.modules() if hasattr(module, "has_gate") and hasattr(module, "is_transposed")]
    return [m for m in modules if all(getattr(getattr(m, name, None), "ndim", 0) == 3 for name in _matrix_names(m))]


def _matrix_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
