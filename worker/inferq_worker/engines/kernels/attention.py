"""Attention that reads keys and values from scattered cells. Each lane of a register holds one query."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from inferq_worker.engines.common.cells import Indices
from inferq_worker.engines.kernels.compiler import inner, kernel, parallel
from inferq_worker.engines.kernels.rows import rows_of, tasks_for
from inferq_worker.engines.kernels.vectors import (
    LANES,
    Floats,
    exp2,
    full,
    highest,
    if_less,
    larger,
    load,
    prefetch,
    scratch,
    spread,
    store,
    tanh,
    total,
)

# Keys and values: float32, or the bits of float16.
Cache = NDArray[np.float32] | NDArray[np.uint16]

# Sums that a product keeps in registers.
_SUMS = 8
_BLOCK_KEYS = 32
ONE_ROW_KEYS = 128
_PREFETCHED_CELLS = 4
_MAX_WIDTH = 1024
# From one cell of a block to the next. A constant takes no register, and the odd line spreads cells over the cache.
_STRIDE = _MAX_WIDTH + 16
_START, _END, _MAXIMUM, _DENOMINATOR, _SOFTMAX_SIZE = range(0, 5 * LANES, LANES)
_LOWEST = -1e30
_LOG2_E = np.log2(np.e)


class AttentionPlan(NamedTuple):
    """A partial is one row's attention over one range of `cells`. A row's result merges all of its partials."""

    cells: Indices
    # For each partial: its row, and where its range starts and ends. Neither end goes back within a task.
    rows: Indices
    starts: Indices
    ends: Indices
    # [tasks, 2]: ranges of partials that read much the same cells.
    tasks: Indices
    # Partials that are in no task. Each has at most ONE_ROW_KEYS cells.
    one_row: Indices
    # Row r's partials are by_row[row_starts[r] : row_starts[r + 1]].
    by_row: Indices
    row_starts: Indices


def fits(size: int, width: int) -> bool:
    """Whether `attend` takes keys of this size, in cells of this width."""
    return size % max(_SUMS, LANES) == width % max(_SUMS, LANES) == 0 and width <= _MAX_WIDTH


@kernel
def attend(queries: Floats, memory: Cache, scale: float, cap: float, sinks: Floats, plan: AttentionPlan) -> Floats:
    """Takes [rows, heads, size] and [cells, key heads, a key and then a value]. Returns [rows, heads, value size].

    `cap` is the scores' soft cap, or 0. `sinks` is empty, or has for each head a score that only joins the denominator.
    """
    rows, heads, size = queries.shape
    value_size = memory.shape[2] - size
    # Each partial's online-softmax state: weighted values, then at the end the denominator and the running maximum.
    sums = np.empty((len(plan.rows), heads, value_size + LANES), np.float32)
    arguments = queries, memory, np.float32(scale * _LOG2_E), np.float32(cap * _LOG2_E), plan, sums
    _attend_tiles(len(plan.tasks) * memory.shape[1], arguments)
    _attend_one_row(len(plan.one_row), arguments)
    output = np.empty((rows, heads, value_size), np.float32)
    _merge(tasks_for(rows), (sums, sinks, plan.by_row, plan.row_starts, output))
    return output


@inner
def _add_products(out: Floats, keep: Any, block: Floats, down: int, across: int, vectors: Floats, depth: int) -> None:
    """out[i] = keep * out[i] + the sum over k of block[i * down + k * across] * vectors[k], counting in registers."""
    for i in range(0, len(out) // LANES, _SUMS):
        a = b = c = d = e = f = g = h = full(0)
        for k in range(depth):
            vector, place = load(vectors, k * LANES), i * down + k * across
            a = a + vector * spread(block, place)
            b = b + vector * spread(block, place + down)
            c = c + vector * spread(block, place + 2 * down)
            d = d + vector * spread(block, place + 3 * down)
            e = e + vector * spread(block, place + 4 * down)
            f = f + vector * spread(block, place + 5 * down)
            g = g + vector * spread(block, place + 6 * down)
            h = h + vector * spread(block, place + 7 * down)
        for row, new in enumerate((a, b, c, d, e, f, g, h), i):
            store(out, row * LANES, new if keep is None else new + keep * load(out, row * LANES))


@inner
def _soft_cap(scores: Floats, cap: float) -> None:
    for i in range(0, len(scores), LANES):
        store(scores, i, tanh(load(scores, i) / full(cap)) * full(cap))


@inner
def _update_softmax(scores: Floats, count: int, first_key: int, softmax: Floats) -> Any:
    """Turn scores into weights, relative to each query's running maximum. Returns what earlier sums shrink by."""
    start, end, hidden, weights = load(softmax, _START), load(softmax, _END), full(-np.inf), full(0)
    best = earlier_best = load(softmax, _MAXIMUM)
    for key in range(count):
        place = full(first_key + key)
        score = if_less(place, end, if_less(place, start, hidden, load(scores, key * LANES)), hidden)
        store(scores, key * LANES, score)
        best = larger(best, score)
    for key in range(count):
        weight = exp2(load(scores, key * LANES) - best)
        store(scores, key * LANES, weight)
        weights = weights + weight
    keep = exp2(earlier_best - best)
    store(softmax, _MAXIMUM, best)
    store(softmax, _DENOMINATOR, weights + keep * load(softmax, _DENOMINATOR))
    return keep


@inner
def _gather(block: Floats, memory: Cache, key_head: int, cells: Indices) -> None:
    """Copy one block of cells, and prefetch the next. A short block is padded with its last cell."""
    _, key_heads, width = memory.shape
    for key in range(_padded(min(_BLOCK_KEYS, len(cells)))):
        cell, coming = cells[min(key, len(cells) - 1)], cells[min(key + _BLOCK_KEYS, len(cells) - 1)]
        for i in range(0, width, LANES):
            store(block, key * _STRIDE + i, load(memory, (cell * key_heads + key_head) * width + i))
            prefetch(memory, (coming * key_heads + key_head) * width + i)


@inner
def _padded(count: int) -> int:
    return -(-count // _SUMS) * _SUMS


@parallel
def _attend_tiles(
    index: int, queries: Floats, memory: Cache, scale: float, cap: float, plan: AttentionPlan, sums: Floats
) -> None:
    _, key_heads, width = memory.shape
    size, group, key_head = queries.shape[2], queries.shape[1] // key_heads, index % key_heads
    first, last = plan.tasks[index // key_heads, 0], plan.tasks[index // key_heads, 1]
    lanes, begin, end = (last - first) * group, plan.starts[first], plan.ends[last - 1]
    # A tile holds one query a lane. Its state is the queries, their outputs and their softmax state.
    outputs, softmax = size * LANES, width * LANES
    tiles = -(-lanes // LANES)
    state = scratch(tiles * (softmax + _SOFTMAX_SIZE)).reshape(tiles, softmax + _SOFTMAX_SIZE)
    state.fill(0)
    for lane in range(lanes):
        partial, head = first + lane // group, key_head * group + lane % group
        column = state[lane // LANES, lane % LANES :]
        query = queries[plan.rows[partial], head]
        for i in range(size):
            column[i * LANES] = query[i] * scale
        column[softmax + _START], column[softmax + _END] = plan.starts[partial] - begin, plan.ends[partial] - begin
        column[softmax + _MAXIMUM] = _LOWEST
    block = scratch(_BLOCK_KEYS * _STRIDE)
    scores = scratch(_BLOCK_KEYS * LANES)
    for start in range(begin, end, _BLOCK_KEYS):
        _gather(block, memory, key_head, plan.cells[start:end])
        for tile in range(tiles):
            count = min(_BLOCK_KEYS, plan.ends[first + (min(lanes, (tile + 1) * LANES) - 1) // group] - start)
            if count > 0:
                _add_products(scores[: _padded(count) * LANES], None, block, _STRIDE, 1, state[tile], size)
                if cap:
                    _soft_cap(scores[: count * LANES], cap)
                keep = _update_softmax(scores, count, start - begin, state[tile, softmax:])
                _add_products(state[tile, outputs:softmax], keep, block[size:], 1, _STRIDE, scores, count)
    for lane in range(lanes):
        result = sums[first + lane // group, key_head * group + lane % group]
        column = state[lane // LANES, lane % LANES :]
        values = column[outputs:]
        for i in range(width - size):
            result[i] = values[i * LANES]
        result[-2], result[-1] = column[softmax + _DENOMINATOR], column[softmax + _MAXIMUM]


@parallel
def _attend_one_row(
    index: int, queries: Floats, memory: Cache, scale: float, cap: float, plan: AttentionPlan, sums: Floats
) -> None:
    """One row's queries would leave most lanes empty, so here the lanes run along a head."""
    partial = plan.one_row[index]
    cells = plan.cells[plan.starts[partial] : plan.ends[partial]]
    query, result = queries[plan.rows[partial]], sums[partial]
    (heads, size), (_, key_heads, width) = query.shape, memory.shape
    group = heads // key_heads
    scores = scratch(heads * ONE_ROW_KEYS).reshape(heads, ONE_ROW_KEYS)
    scores.fill(-np.inf)
    for key in range(len(cells)):
        coming = cells[min(key + _PREFETCHED_CELLS, len(cells) - 1)]
        for key_head in range(key_heads):
            place = (cells[key] * key_heads + key_head) * width
            for i in range(0, size, LANES):
                prefetch(memory, (coming * key_heads + key_head) * width + i)
            for head in range(key_head * group, (key_head + 1) * group):
                product = full(0)
                for i in range(0, size, LANES):
                    product = product + load(query, head * size + i) * load(memory, place + i)
                scores[head, key] = total(product) * scale
    result.fill(0)
    for head in range(heads):
        line = scores[head]
        if cap:
            _soft_cap(line, cap)
            line[len(cells) :].fill(-np.inf)
        best = result[head, -1] = highest(line)
        for key in range(0, len(cells), LANES):
            weights = exp2(load(line, key) - full(best))
            store(line, key, weights)
            result[head, -2] += total(weights)
    for key in range(len(cells)):
        coming = cells[min(key + _PREFETCHED_CELLS, len(cells) - 1)]
        for key_head in range(key_heads):
            for i in range(size, width, LANES):
                prefetch(memory, (coming * key_heads + key_head) * width + i)
                value = load(memory, (cells[key] * key_heads + key_head) * width + i)
                for head in range(key_head * group, (key_head + 1) * group):
                    place = head * result.shape[1] + i - size
                    store(result, place, load(result, place) + value * spread(scores, head * ONE_ROW_KEYS + key))


@parallel
def _merge(index: int, sums: Floats, sinks: Floats, by_row: Indices, row_starts: Indices, output: Floats) -> None:
    rows, heads, size = output.shape
    for row in rows_of(index, rows):
        first, last = row_starts[row], row_starts[row + 1]
        for head in range(heads):
            best = sink = np.float32(sinks[head] * _LOG2_E if len(sinks) else _LOWEST)
            for partial in range(first, last):
                best = max(best, sums[by_row[partial], head, -1])
            weights = np.exp2(sink - best) if len(sinks) else np.float32(0)
            for partial in range(first, last):
                weights += np.exp2(sums[by_row[partial], head, -1] - best) * sums[by_row[partial], head, -2]
            for i in range(size):
                output[row, head, i] = 0
            for partial in range(first, last):
                source = by_row[partial]
                share = np.exp2(sums[source, head, -1] - best) / weights
                for i in range(size):
                    output[row, head, i] += share * sums[source, head, i]
