"""A few rows' attention over a few cells. Their queries would not fill a panel, so the lanes run along a head."""

import numpy as np

from inferq_worker.engines.common.cells import Indices
from inferq_worker.engines.kernels.attention_tiles import LOWEST, prefetch_cells
from inferq_worker.engines.kernels.compiler import inner, parallel
from inferq_worker.engines.kernels.plan import NARROW_KEYS, AttentionPlan
from inferq_worker.engines.kernels.vectors import (
    LANES,
    Cache,
    Floats,
    exp2,
    full,
    highest,
    load,
    scratch,
    soft_cap,
    spread,
    store,
    total,
)

_PREFETCHED_CELLS = 12


@parallel
def attend_rows(
    index: int, queries: Floats, memory: Cache, scale: float, cap: float, plan: AttentionPlan, sums: Floats
) -> None:
    (task, key_head), group = divmod(index, len(memory)), queries.shape[1] // len(memory)
    first, scores = plan.narrow[task, 0], scratch(NARROW_KEYS)
    for partial in range(first, plan.narrow[task, 1]):
        cells = plan.cells[plan.starts[partial] : plan.ends[partial]]
        for head in range(key_head * group, (key_head + 1) * group):
            query, result = queries[plan.rows[partial], head], sums[partial, head]
            _score(query, memory[key_head], cells, scale, partial == first and head == key_head * group, scores)
            line = scores[: max(1, -(-len(cells) // LANES)) * LANES]
            for key in range(0, len(line) if cap else 0, LANES):
                store(line, key, soft_cap(load(line, key), cap))
            line[len(cells) :].fill(-np.inf)
            best, denominator = max(highest(line), np.float32(LOWEST)), full(0)
            for key in range(0, len(line), LANES):
                weights = exp2(load(line, key) - full(best))
                store(line, key, weights)
                denominator = denominator + weights
            result[-2], result[-1] = total(denominator), best
            _sum_values(line, memory[key_head], cells, len(query), result)


@inner
def _score(query: Floats, memory: Cache, cells: Indices, scale: float, cold: bool, scores: Floats) -> None:
    """Four keys at a time. Past the end, the last is repeated."""
    last, width = len(cells) - 1, memory.shape[1]
    prefetch_cells(memory, cells[: _PREFETCHED_CELLS * cold])
    for key in range(0, len(cells), 4):
        if cold:
            prefetch_cells(memory, cells[key + _PREFETCHED_CELLS : key + _PREFETCHED_CELLS + 4])
        four = cells[key], cells[min(key + 1, last)], cells[min(key + 2, last)], cells[min(key + 3, last)]
        a = b = c = d = full(0)
        for i in range(0, len(query), LANES):
            numbers = load(query, i)
            a, b = a + numbers * load(memory, four[0] * width + i), b + numbers * load(memory, four[1] * width + i)
            c, d = c + numbers * load(memory, four[2] * width + i), d + numbers * load(memory, four[3] * width + i)
        scores[key], scores[key + 1] = total(a) * scale, total(b) * scale
        scores[key + 2], scores[key + 3] = total(c) * scale, total(d) * scale


@inner
def _sum_values(weights: Floats, memory: Cache, cells: Indices, size: int, result: Floats) -> None:
    """Four registers of each value at a time. Past the end, the last is repeated."""
    width = memory.shape[1]
    last = width - LANES
    for i in range(size, width, 4 * LANES):
        four = i, min(i + LANES, last), min(i + 2 * LANES, last), min(i + 3 * LANES, last)
        a = b = c = d = full(0)
        for key in range(len(cells)):
            weight, cell = spread(weights, key), cells[key] * width
            a, b = a + weight * load(memory, cell + four[0]), b + weight * load(memory, cell + four[1])
            c, d = c + weight * load(memory, cell + four[2]), d + weight * load(memory, cell + four[3])
        for place, value in ((four[0], a), (four[1], b), (four[2], c), (four[3], d)):
            store(result, place - size, value)
