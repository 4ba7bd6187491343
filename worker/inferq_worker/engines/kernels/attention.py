"""Attention that reads keys and values from scattered cells. Each lane of a register holds one query."""

from typing import Any, NamedTuple

import numpy as np

from inferq_worker.engines.cells import Indices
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
    total,
)

# Sums that a product keeps in registers.
_SUMS = 8
_BLOCK_KEYS = 32
LONE_KEYS = 128
_PREFETCHED_CELLS = 4
_MAX_WIDTH = 512
# From one cell of a block to the next. A constant takes no register, and the odd line spreads cells over the cache.
_STRIDE = _MAX_WIDTH + 16
_START, _END, _BEST, _TOTAL, _TALLY = range(0, 5 * LANES, LANES)
_LOWEST = -1e30


class Work(NamedTuple):
    """A meeting is one row of queries with one stretch of `cells`. A row's result merges all of its meetings."""

    cells: Indices
    # For each meeting: its row, and where its stretch starts and ends. Neither end goes back within a task.
    rows: Indices
    starts: Indices
    ends: Indices
    # [tasks, 2]: ranges of meetings that read much the same cells.
    tasks: Indices
    # Meetings that are in no task. Each has at most LONE_KEYS cells.
    lone: Indices
    # Row r's meetings are by_row[row_starts[r] : row_starts[r + 1]].
    by_row: Indices
    row_starts: Indices


def fits(size: int, width: int) -> bool:
    """Whether `attend` takes keys of this size, in cells of this width."""
    return size % max(_SUMS, LANES) == width % max(_SUMS, LANES) == 0 and width <= _MAX_WIDTH


@kernel
def attend(queries: Floats, memory: Floats, scale: float, work: Work) -> Floats:
    """Takes [rows, heads, size] and [cells, key heads, a key and then a value]. Returns [rows, heads, value size]."""
    rows, heads, size = queries.shape
    value_size = memory.shape[2] - size
    # Each meeting's weighted sum of values, and last the sum of its weights and the power of 2 that both are short of.
    sums = np.empty((len(work.rows), heads, value_size + LANES), np.float32)
    arguments = queries, memory, np.float32(scale * np.log2(np.e)), work, sums
    _meet(len(work.tasks) * memory.shape[1], arguments)
    _meet_alone(len(work.lone), arguments)
    output = np.empty((rows, heads, value_size), np.float32)
    _merge(tasks_for(rows), (sums, work.by_row, work.row_starts, output))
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
def _weigh(scores: Floats, count: int, first_key: int, tally: Floats) -> Any:
    """Turn scores into weights, relative to each query's best so far. Returns what earlier sums shrink by."""
    start, end, hidden, weights = load(tally, _START), load(tally, _END), full(-np.inf), full(0)
    best = earlier_best = load(tally, _BEST)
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
    store(tally, _BEST, best)
    store(tally, _TOTAL, weights + keep * load(tally, _TOTAL))
    return keep


@inner
def _gather(block: Floats, memory: Floats, key_head: int, cells: Indices) -> None:
    """Copy a block's worth of the cells, and ask for the next. A short block is padded with its last cell."""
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
def _meet(index: int, queries: Floats, memory: Floats, scale: float, work: Work, sums: Floats) -> None:
    _, key_heads, width = memory.shape
    size, group, key_head = queries.shape[2], queries.shape[1] // key_heads, index % key_heads
    first, last = work.tasks[index // key_heads, 0], work.tasks[index // key_heads, 1]
    lanes, begin, end = (last - first) * group, work.starts[first], work.ends[last - 1]
    # A tile is a register's worth of queries. Its state is their numbers, then their outputs', then a tally.
    outputs, tally = size * LANES, width * LANES
    tiles = -(-lanes // LANES)
    state = scratch(tiles * (tally + _TALLY)).reshape(tiles, tally + _TALLY)
    state.fill(0)
    for lane in range(lanes):
        meeting, head = first + lane // group, key_head * group + lane % group
        column = state[lane // LANES, lane % LANES :]
        query = queries[work.rows[meeting], head]
        for i in range(size):
            column[i * LANES] = query[i] * scale
        column[tally + _START], column[tally + _END] = work.starts[meeting] - begin, work.ends[meeting] - begin
        column[tally + _BEST] = _LOWEST
    block = scratch(_BLOCK_KEYS * _STRIDE)
    scores = scratch(_BLOCK_KEYS * LANES)
    for start in range(begin, end, _BLOCK_KEYS):
        _gather(block, memory, key_head, work.cells[start:end])
        for tile in range(tiles):
            count = min(_BLOCK_KEYS, work.ends[first + (min(lanes, (tile + 1) * LANES) - 1) // group] - start)
            if count > 0:
                _add_products(scores[: _padded(count) * LANES], None, block, _STRIDE, 1, state[tile], size)
                keep = _weigh(scores, count, start - begin, state[tile, tally:])
                _add_products(state[tile, outputs:tally], keep, block[size:], 1, _STRIDE, scores, count)
    for lane in range(lanes):
        result = sums[first + lane // group, key_head * group + lane % group]
        column = state[lane // LANES, lane % LANES :]
        values = column[outputs:]
        for i in range(width - size):
            result[i] = values[i * LANES]
        result[-2], result[-1] = column[tally + _TOTAL], column[tally + _BEST]


@parallel
def _meet_alone(index: int, queries: Floats, memory: Floats, scale: float, work: Work, sums: Floats) -> None:
    """One row's queries would leave most lanes empty, so here the lanes run along a head."""
    meeting = work.lone[index]
    cells = work.cells[work.starts[meeting] : work.ends[meeting]]
    query, result = queries[work.rows[meeting]], sums[meeting]
    (heads, size), (_, key_heads, width) = query.shape, memory.shape
    group = heads // key_heads
    scores = scratch(heads * LONE_KEYS).reshape(heads, LONE_KEYS)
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
                    store(result, place, load(result, place) + value * spread(scores, head * LONE_KEYS + key))


@parallel
def _merge(index: int, sums: Floats, by_row: Indices, row_starts: Indices, output: Floats) -> None:
    rows, heads, size = output.shape
    for row in rows_of(index, rows):
        first, last = row_starts[row], row_starts[row + 1]
        for head in range(heads):
            best, weights = np.float32(_LOWEST), np.float32(0)
            for meeting in range(first, last):
                best = max(best, sums[by_row[meeting], head, -1])
            for meeting in range(first, last):
                weights += np.exp2(sums[by_row[meeting], head, -1] - best) * sums[by_row[meeting], head, -2]
            for i in range(size):
                output[row, head, i] = 0
            for meeting in range(first, last):
                source = by_row[meeting]
                share = np.exp2(sums[source, head, -1] - best) / weights
                for i in range(size):
                    output[row, head, i] += share * sums[source, head, i]
