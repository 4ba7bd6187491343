"""A mixture's experts. On a CPU their weights stay in 16 bits, and each expert's tokens are multiplied as a group."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from inferq_worker.engines import kernels
from inferq_worker.engines.common.linear import fits_float16


class _Matrices:
    """One for each expert."""

    def __init__(self, weights: Tensor, biases: Tensor | None) -> None:
        """Takes [experts, outputs, inputs]."""
        self._outputs = weights.shape[1]
        self._biases = None if biases is None else biases.float()
        self._compiled = kernels.usable("products")
        if self._compiled:
            from inferq_worker.engines.kernels.products import PANEL

            self._weights = weights.new_empty(
                len(weights), -(-self._outputs // PANEL), weights.shape[2], PANEL, dtype=torch.float16
            )
            for panels, matrix in zip(self._weights, weights, strict=True):
                panels.copy_(functional.pad(matrix, (0, 0, 0, -self._outputs % PANEL)).unflatten(0, (-1, PANEL)).mT)
        else:
            self._weights = weights.half()

    def multiply(self, rows: Tensor, sources: Tensor, experts: Tensor, bounds: Tensor) -> Tensor:
        """Each of rows[sources] by its expert. They are sorted by expert, and expert e's start at bounds[e]."""
        if self._compiled:
            from inferq_worker.engines.kernels.products import multiply

            arrays = (
                tensor.contiguous().numpy() for tensor in (rows, sources, bounds, self._weights.view(torch.int16))
            )
            products = torch.from_numpy(multiply(*arrays))[:, : self._outputs]
        else:
            groups = zip(self._weights, pairwise(bounds.tolist()), strict=True)
            products = torch.cat([rows[sources[a:b]] @ matrix.float().T for matrix, (a, b) in groups if a < b])
        return products if self._biases is None else products.add_(self._biases[experts])


class _GroupedExperts:
    """Stands in for the forward pass of any module that follows transformers' interface for experts."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._edges = torch.arange(len(module.down_proj) + 1)
        self._up, self._down = (self._take(name) for name in _matrix_names(module))

    def _take(self, name: str) -> _Matrices:
        weights = getattr(self._module, name)
        delattr(self._module, name)
        biases = getattr(self._module, f"{name}_bias") if self._module.has_bias else None
        return _Matrices(weights.mT if self._module.is_transposed else weights, biases)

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


def pack_experts(model: nn.Module) -> None:
    for module in find_experts(model):
        if all(fits_float16(matrix) for name in _matrix_names(module) for matrix in getattr(module, name)):
            module.forward = _GroupedExperts(module)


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
