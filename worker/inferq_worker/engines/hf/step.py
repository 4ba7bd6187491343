"""One forward pass over a packed batch, and the memory that lasts between passes.

A stock model needs no cache and no padding: its attention and its stateful layers find the running step here.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from inferq_worker.engines import kernels
from inferq_worker.engines.common import torch_devices
from inferq_worker.engines.common.cells import Indices
from inferq_worker.engines.common.spans import Mask, Span, new_cells
from inferq_worker.engines.gpu.plan import PagedPlan, plan_paged
from inferq_worker.engines.hf import paged
from inferq_worker.engines.hf.blocks import Blocks, Scoring

running: ContextVar["Step"] = ContextVar("step")
_NO_SINKS = np.empty(0, np.float32)


class Unsupported(Exception):
    """The model needs something that a packed batch does not do."""


class AttentionCall(NamedTuple):
    """One of a forward pass's calls to the attention function."""

    mask: Mask
    # The call whose keys and values it reads: its own number, or an earlier one.
    source: int


class Memory:
    """It takes its shapes from the first pass. Pages that are never written are never taken from the system."""

    def __init__(self, capacity: int, slots: int, rounds: bool = False) -> None:
        """With `rounds`, keys and values are float16, and the CPU's attention multiplies in 16-bit integers."""
        self.capacity, self.slots, self.rounds = capacity, slots, rounds
        # Whether every attention call so far has run on the GPU's kernel.
        self.all_paged = True
        # By the attention call that writes the first of them: [layers, cells, key heads, a key and then a value].
        self.layers: dict[int, Tensor] = {}
        # In the order of their use: [slots, ...].
        self.states: list[Tensor] = []

    @property
    def bytes_per_token(self) -> int:
        return sum(layers[:, 0].nbytes for layers in self.layers.values())

    @property
    def bytes_per_slot(self) -> int:
        return sum(state[0].nbytes for state in self.states)

    def new_layers(self, count: int, key_heads: int, width: int, like: Tensor) -> Tensor:
        dtype = torch.float16 if self.rounds else like.dtype
        if torch_devices.is_gpu(like.device):
            return like.new_empty(count, self.capacity, key_heads, width, dtype=dtype)
        # The CPU's kernels read one head at a time.
        return like.new_empty(count, key_heads, self.capacity, width, dtype=dtype).transpose(1, 2)


class Step:
    def __init__(
        self, memory: Memory, calls: Sequence[AttentionCall], spans: list[Span], slots: list[int], wanted: Tensor
    ) -> None:
        self.spans = spans
        self.slots = np.array(slots)
        # The rows whose logits are asked for.
        self.wanted = wanted
        # For each span, whether it takes the model's long-context rotation.
        self.long: list[bool] = []
        # Whether stateful layers run the model's own code, on groups of feeds.
        self.in_groups = False
        self.paged_plans: dict[Mask, PagedPlan] = {}
        self._memory = memory
        self._calls = calls
        self._longest = max(len(span.cells) for span in spans)
        self._plans: dict[tuple[int, int, Mask] | tuple[int, Mask], Any] = {}
        self._call = self._state = 0

    @contextmanager
    def run(self) -> Iterator[None]:
        token = running.set(self)
        try:
            yield
        finally:
            running.reset(token)

    @cached_property
    def new_cells(self) -> Tensor:
        return torch.from_numpy(new_cells(self.spans)).to(self.wanted.device)

    @cached_property
    def bounds(self) -> Indices:
        """Each span's first row, and then the number of rows."""
        return np.array([*(span.row for span in self.spans), len(self.new_cells)])

    @property
    def writes_keys(self) -> bool:
        """Whether the coming attention call has keys and values of its own."""
        return self._calls[self._call].source == self._call

    def keys_and_values(self, key_heads: int, width: int, like: Tensor, calls: int = 1) -> Tensor:
        """The memory of each of the coming attention calls."""
        if (source := self._calls[self._call].source) not in self._memory.layers:
            self._memory.layers[source] = self._memory.new_layers(calls, key_heads, width, like)
        return self._memory.layers[source]

    def next_state(self, shape: Sequence[int], like: Tensor) -> Tensor:
        if self._state == len(self._memory.states):
            self._memory.states.append(like.new_empty(self._memory.slots, *shape))
            self._memory.states[-1][self.slots] = 0
        self._state += 1
        return self._memory.states[self._state - 1]

    def attend(self, query: Tensor, memory: Tensor, scoring: Scoring) -> Tensor:
        """Takes and returns [rows, heads, head size], once the step's own keys and values are in `memory`."""
        mask, heads, (_, key_heads, width) = self._calls[self._call].mask, query.shape[1], memory.shape
        if runs_compiled(query, width):
            from inferq_worker.engines.kernels.attention import attend

            sinks = _NO_SINKS if scoring.sinks is None else scoring.sinks.numpy()
            arrays, plan = (query.contiguous().numpy(), cache_array(memory)), self.take_plan(heads // key_heads)
            return torch.from_numpy(attend(*arrays, scoring.scale, scoring.cap, sinks, plan))
        self._call += 1
        if torch_devices.is_gpu(query.device) and paged.usable(query, memory, scoring):
            if mask not in self.paged_plans:
                self.paged_plans[mask] = plan_paged(self.spans, mask).to(query.device)
            return paged.attend(query, memory, scoring, self.paged_plans[mask])
        self._memory.all_paged = False
        if (key := (heads, key_heads, self._effective(mask))) not in self._plans:
            self._plans[key] = Blocks(self.spans, query, key_heads, key[-1])
        output: Tensor = self._plans[key].attend(query, memory, scoring)
        return output

    def take_plan(self, group: int, calls: int = 1) -> Any:
        """The CPU kernel's plan for the coming attention calls, which share a mask. They then count as made."""
        from inferq_worker.engines.kernels.plan import plan_attention

        if (key := (group, self._effective(self._calls[self._call].mask))) not in self._plans:
            self._plans[key] = plan_attention(self.spans, *key, self._memory.rounds)
        self._call += calls
        return self._plans[key]

    def _effective(self, mask: Mask) -> Mask:
        return mask._replace(window=None) if mask.window and mask.window >= self._longest else mask


def cache_array(memory: Tensor) -> Any:
    """Keys and values as the CPU's kernels take them."""
    return (memory.view(torch.uint16) if memory.dtype == torch.float16 else memory).transpose(-3, -2).numpy()


def runs_compiled(query: Tensor, width: int) -> bool:
    """Whether the kernel takes these queries, with a key and a value of this width together."""
    if torch_devices.is_gpu(query.device) or query.dtype != torch.float32 or not kernels.usable("attention"):
        return False
    from inferq_worker.engines.kernels.attention import fits

    return fits(query.shape[-1], width)
