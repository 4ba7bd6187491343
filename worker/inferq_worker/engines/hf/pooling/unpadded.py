"""Runs a stock model's trunk on many inputs as one row with no padding, through the CPU's attention kernel."""

from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from inferq_worker.engines.common.cells import Indices
from inferq_worker.engines.common.spans import Part
from inferq_worker.engines.hf.attention import require_plain
from inferq_worker.engines.hf.step import Unsupported, runs_compiled
from inferq_worker.engines.kernels import exact

IMPLEMENTATION = "inferq_unpadded"
_IDLE_OPTIONS = {"dropout", "position_ids", "use_cache", "cache_position", "deterministic", "return_dict"}


class Layout:
    """Where each input lies in the row."""

    def __init__(self, lengths: list[int], in_integers: bool) -> None:
        self.lengths = lengths
        self._in_integers = in_integers and not exact.get()
        self._plans: dict[tuple[int, bool, int | None], Any] = {}

    def positions(self) -> Indices:
        return np.concatenate([np.arange(length) for length in self.lengths])

    def plan(self, group: int, causal: bool, window: int | None) -> Any:
        """A token sees those that are fewer than `window` places away."""
        from inferq_worker.engines.kernels.plan import plan_parts

        if (key := (group, causal, window)) not in self._plans:
            parts, first = [], 0
            for length in self.lengths:
                places, reach = np.arange(length), window or length
                ends = places + 1 if causal else np.minimum(places + reach, length)
                parts.append(Part(first + places, first + places, np.maximum(places - reach + 1, 0), ends))
                first += length
            self._plans[key] = plan_parts(parts, group, self._in_integers)
        return self._plans[key]


_layout: ContextVar[Layout] = ContextVar("layout")


def first_position(model: Any) -> int:
    """RoBERTa counts positions from just after its padding token's id."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    reserved = getattr(table, "padding_idx", None)
    return 0 if reserved is None else int(reserved) + 1


class UnpaddedTrunk:
    def __init__(self, trunk: Any, in_integers: bool) -> None:
        """The trunk must have this module's attention."""
        self._forward = trunk.forward
        self._first_position = first_position(trunk)
        self._in_integers = in_integers

    def __call__(self, lengths: list[int], features: dict[str, Tensor]) -> Any:
        """`features` are the model's arguments, each of [1, all the inputs' tokens]."""
        layout = Layout(lengths, self._in_integers)
        token = _layout.set(layout)
        try:
            positions = torch.from_numpy(layout.positions() + self._first_position)
            return self._forward(**features, position_ids=positions[None])
        finally:
            _layout.reset(token)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    require_plain(attention_mask, options, _IDLE_OPTIONS)
    if not runs_compiled(query, key.shape[3] + value.shape[3]):
        raise Unsupported("the attention kernel does not take its heads")
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    queries, memory = query[0].transpose(0, 1), torch.cat([key[0], value[0]], dim=2)
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    return attend_within_inputs(queries, memory, scale, bool(causal), sliding_window, softcap or 0)[None], None


def attend_within_inputs(
    queries: Tensor, memory: Tensor, scale: float, causal: bool = False, window: int | None = None, cap: float = 0
) -> Tensor:
    """Takes [rows, heads, size] and [key heads, rows, a key and then a value]."""
    from inferq_worker.engines.kernels.attention import attend

    plan = _layout.get().plan(queries.shape[1] // len(memory), causal, window)
    arrays = queries.contiguous().numpy(), memory.contiguous().numpy()
    return torch.from_numpy(attend(*arrays, float(scale), float(cap), np.empty(0, np.float32), plan))


AttentionInterface.register(IMPLEMENTATION, _attention)
