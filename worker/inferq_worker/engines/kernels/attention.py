"""Attention that reads keys and values from scattered cells, in partials that are merged at the end."""

import numpy as np

from inferq_worker.engines.common.cells import Indices
from inferq_worker.engines.kernels.attention_rows import attend_rows
from inferq_worker.engines.kernels.attention_tiles import LOWEST, MAX_WIDTH, attend_tiles
from inferq_worker.engines.kernels.compiler import kernel, parallel
from inferq_worker.engines.kernels.plan import AttentionPlan
from inferq_worker.engines.kernels.rows import rows_of, tasks_for
from inferq_worker.engines.kernels.vectors import LANES, Cache, Floats, full, load, store

_LOG2_E = np.log2(np.e)


def fits(size: int, width: int) -> bool:
    """Whether `attend` takes keys of this size, in cells of this width."""
    return size % LANES == width % LANES == 0 and width <= MAX_WIDTH


@kernel
def attend(queries: Floats, memory: Cache, scale: float, cap: float, sinks: Floats, plan: AttentionPlan) -> Floats:
    """Takes [rows, heads, size] and [key heads, cells, a key and then a value]. Returns [rows, heads, value size].

    `cap` is the scores' soft cap, or 0. `sinks` is empty, or has for each head a score that only joins the denominator.
    """
    rows, heads, size = queries.shape
    value_size = memory.shape[2] - size
    # Each partial's online-softmax state: weighted values, then at the end the denominator and the reference score.
    sums = np.empty((len(plan.rows), heads, value_size + LANES), np.float32)
    arguments = queries, memory, np.float32(scale * _LOG2_E), np.float32(cap * _LOG2_E), plan, sums
    attend_tiles(len(plan.wide) * len(memory), arguments)
    attend_rows(len(plan.narrow) * len(memory), arguments)
    output = np.empty((rows, heads, value_size), np.float32)
    _merge(tasks_for(rows), (sums, sinks, plan.by_row, plan.row_starts, output))
    return output


@parallel
def _merge(index: int, sums: Floats, sinks: Floats, by_row: Indices, row_starts: Indices, output: Floats) -> None:
    rows, heads, size = output.shape
    for row in rows_of(index, rows):
        first, last = row_starts[row], row_starts[row + 1]
        for head in range(heads):
            best = sink = np.float32(sinks[head] * _LOG2_E if len(sinks) else LOWEST)
            for partial in range(first, last):
                best = max(best, sums[by_row[partial], head, -1])
            weights = np.exp2(sink - best) if len(sinks) else np.float32(0)
            for partial in range(first, last):
                weights += np.exp2(sums[by_row[partial], head, -1] - best) * sums[by_row[partial], head, -2]
            target = output[row, head]
            for partial in range(first, last):
                source = sums[by_row[partial], head]
                share = full(np.exp2(source[-1] - best) / weights)
                for i in range(0, size, LANES):
                    store(target, i, share * load(source, i) + (load(target, i) if partial > first else full(0)))
