"""Replays small steps as CUDA graphs. Launching a step's kernels from Python takes longer than the GPU needs for them.

A graph is recorded for each size of step, at its first use, on input tensors that are then refilled for each step.
"""

import gc
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inferq_shared.errors import describe
from inferq_worker.engines.base import Rows
from inferq_worker.engines.common.spans import Mask, Span, new_cells
from inferq_worker.engines.gpu.plan import PagedPlan, plan_paged
from inferq_worker.engines.hf.step import AttentionCall, Memory, Step

log = logging.getLogger(__name__)

# A step is padded to the next of these. A larger one keeps the GPU busy without a graph.
_ROWS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 576)
# A large step is mostly prompts, and wants the logits of no more rows than this.
_FEW_WANTED = 64
_MOST_CELLS = 2**22

Replay = Callable[[], None]


class Recorder:
    """All graphs share one pool of memory, since only one runs at a time."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        # cuBLAS has a workspace for each stream, which another engine's graphs would free as they go.
        self._stream = torch.cuda.Stream()

    def record(self, run: Replay) -> Replay:
        # The first run compiles kernels. A pass that waits for the GPU cannot be recorded, and fails the second.
        run()
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        graph = torch.cuda.CUDAGraph()
        # Freeing an old graph would spoil the recording.
        gc.disable()
        try:
            # A recording that fails does not put the stream back. Other threads ask CUDA about memory meanwhile.
            with (
                torch.cuda.stream(torch.cuda.current_stream()),
                torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
            ):
                run()
        finally:
            gc.enable()
        return graph.replay


class _Graph:
    def __init__(self, rows: int, wanted: int, entries: int, cells: dict[Mask, Tensor], device: torch.device) -> None:
        self.replay: Replay | None = None
        self.wanted = wanted
        # Tokens, positions, new cells and wanted rows.
        self.inputs = torch.zeros(4, rows, dtype=torch.long, device=device)
        shapes = (entries, 4), (entries, 3), (entries,), (rows, 2)
        self.plans = {mask: PagedPlan(own, *map(own.new_zeros, shapes)) for mask, own in cells.items()}

    def fill(self, columns: Sequence[Any], plans: dict[Mask, PagedPlan]) -> None:
        """Spare rows repeat the last, and so write the same keys to the same cell. Spare tasks have no entries."""
        rows = self.inputs.shape[1]
        self.inputs.copy_(torch.from_numpy(np.stack([_padded(np.asarray(column), rows) for column in columns])))
        for mask, plan in plans.items():
            self.plans[mask].tasks.zero_()
            padded = plan._replace(row_ranges=torch.from_numpy(_padded(plan.row_ranges.numpy(), rows)))
            for target, source in zip(self.plans[mask], padded, strict=True):
                target[: len(source)].copy_(source)


class Graphs:
    def __init__(self, model: Any, memory: Memory, calls: Sequence[AttentionCall]) -> None:
        self._model = model
        self._memory = memory
        self._calls = calls
        self._recorder = Recorder()
        masks = {call.mask for call in calls}
        self._cells = {mask: torch.zeros(_MOST_CELLS, dtype=torch.int32, device=model.device) for mask in masks}
        self._graphs: dict[tuple[int, int, int], _Graph] = {}
        # A mixture's experts wait for the GPU at some sizes only.
        self.failed_sizes: set[tuple[int, int, int]] = set()
        self._logits: Tensor | None = None

    def run(self, rows: Rows, spans: list[Span]) -> Tensor | None:
        """The wanted rows' logits, or None if the step must run without a graph."""
        if not (size := next((size for size in _ROWS if size >= len(rows.tokens)), None)):
            return None
        plans = {mask: plan_paged(spans, mask) for mask in self._cells}
        if any(len(plan.cells) > _MOST_CELLS for plan in plans.values()):
            return None
        entries = 4 * size
        while entries < max(len(plan.entries) for plan in plans.values()):
            entries *= 4
        key = size, min(size, _FEW_WANTED) if len(rows.wanted) <= _FEW_WANTED else size, entries
        if key in self.failed_sizes:
            return None
        graph = self._graphs[key] = self._graphs.get(key) or _Graph(*key, self._cells, self._model.device)
        graph.fill([rows.tokens, rows.positions, new_cells(spans), rows.wanted or [0]], plans)
        try:
            graph.replay = graph.replay or self._recorder.record(lambda: self._forward(graph, spans))
        except Exception as error:
            log.warning("Steps of %d tokens run without a CUDA graph, and so more slowly: %s", size, describe(error))
            self.failed_sizes.add(key)
            return None
        graph.replay()
        assert self._logits is not None
        return self._logits[: len(rows.wanted)]

    def _forward(self, graph: _Graph, spans: list[Span]) -> None:
        tokens, positions, cells, wanted = graph.inputs
        wanted = wanted[: graph.wanted]
        step = Step(self._memory, self._calls, spans, [], wanted)
        step.new_cells, step.paged_plans = cells, graph.plans
        with step.run():
            output = self._model(
                input_ids=tokens[None], position_ids=positions[None], logits_to_keep=wanted, use_cache=False
            )
        if self._logits is None:
            self._logits = output.logits.new_empty(_ROWS[-1], output.logits.shape[2])
        self._logits[: len(wanted)] = output.logits[0]


def _padded(array: Any, length: int) -> Any:
    return array[np.minimum(np.arange(length), len(array) - 1)]
