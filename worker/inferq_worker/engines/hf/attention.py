"""Attention over a packed batch. It owns the KV memory, so a stock model needs no cache and no padding."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from inferq_worker.engines.hf.blocks import Blocks
from inferq_worker.engines.hf.plan import Span, plan_attention
from inferq_worker.engines.kernels import attention as kernel

IMPLEMENTATION = "inferq_packed"
# What models pass to an attention function that has no bearing on its result.
_IDLE_OPTIONS = {
    "dropout",
    "position_ids",
    "use_cache",
    "cache_position",
    "output_attentions",
    "output_router_logits",
    "output_hidden_states",
    "return_dict",
    "logits_to_keep",
}


class Unsupported(Exception):
    """The model needs something that packed attention does not do."""


def runs_compiled(query: Tensor, width: int) -> bool:
    """Whether the kernel takes these queries, with a key and a value of this width together."""
    return query.is_cpu and query.dtype == torch.float32 and kernel.fits(query.shape[-1], width)


class KvMemory:
    """For each attention call of a forward pass, a row of keys and values for every cell."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.layers: list[Tensor] = []

    @property
    def bytes_per_token(self) -> int:
        return sum(layer[0].nbytes for layer in self.layers)


class Step:
    """One forward pass's view of the KV memory."""

    def __init__(self, memory: KvMemory, spans: list[Span], wanted: Tensor, windows: list[int | None]) -> None:
        self.new_cells = torch.from_numpy(np.concatenate([s.cells[-s.length :] for s in spans])).to(wanted.device)
        # The rows whose logits are asked for.
        self.wanted = wanted
        # Each layer's sliding window.
        self.windows = windows
        self._memory = memory
        self._spans = spans
        self._longest = max(len(span.cells) for span in spans)
        self._plans: dict[tuple[int, int, int | None, bool], Any] = {}
        self._layer = 0

    def next_memory(self, key_heads: int, width: int, like: Tensor) -> Tensor:
        """The next attention call's cells: [capacity, key heads, a key and then a value]."""
        if self._layer == len(self._memory.layers):
            self._memory.layers.append(like.new_empty(self._memory.capacity, key_heads, width))
        self._layer += 1
        return self._memory.layers[self._layer - 1]

    def attend(self, query: Tensor, memory: Tensor, scale: float, window: int | None) -> Tensor:
        """Takes and returns [rows, heads, head size], once the step's own keys and values are in `memory`."""
        heads, (_, key_heads, width) = query.shape[1], memory.shape
        window = window if window and window < self._longest else None
        compiled = runs_compiled(query, width)
        if (key := (heads, key_heads, window, compiled)) not in self._plans:
            self._plans[key] = (
                plan_attention(self._spans, heads // key_heads, window)
                if compiled
                else Blocks(self._spans, query, key_heads, window)
            )
        if compiled:
            return torch.from_numpy(kernel.attend(query.contiguous().numpy(), memory.numpy(), scale, self._plans[key]))
        output: Tensor = self._plans[key].attend(query, memory, scale)
        return output


def _packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packed_step: Step,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if unknown := [name for name, option in options.items() if option is not None and name not in _IDLE_OPTIONS]:
        raise Unsupported(f"its attention uses {', '.join(unknown)}")
    # A window too long for the check at load to reach has to be declared both ways.
    if attention_mask is not None or (sliding_window or None) != packed_step.windows[module.layer_idx]:
        raise Unsupported("its attention has a mask of its own")
    new = torch.cat([key[0].transpose(0, 1), value[0].transpose(0, 1)], dim=2)
    memory = packed_step.next_memory(new.shape[1], new.shape[2], new).index_copy_(0, packed_step.new_cells, new)
    scale = query.shape[3] ** -0.5 if scaling is None else float(scaling)
    return packed_step.attend(query[0].transpose(0, 1), memory, scale, sliding_window)[None], None


AttentionInterface.register(IMPLEMENTATION, _packed_attention)
