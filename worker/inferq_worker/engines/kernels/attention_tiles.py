"""Many rows' attention over the same cells, a block of keys at a time. Each column of a panel holds one query.

The products are in float32, or in 16-bit integers. Either way their operands lie in arrays of 32-bit words.
"""

from typing import Any

import numpy as np

from inferq_worker.engines.common.cells import Indices
from inferq_worker.engines.kernels.compiler import inner, parallel
from inferq_worker.engines.kernels.microkernel import PANEL, tile_product
from inferq_worker.engines.kernels.plan import BLOCK_KEYS, AttentionPlan
from inferq_worker.engines.kernels.quantize import LEAST_SCALE, LONG_LENGTH, SHORT_LENGTH, scale_of
from inferq_worker.engines.kernels.vectors import (
    LANES,
    Cache,
    Floats,
    exp2,
    full,
    if_less,
    larger,
    load,
    pair,
    prefetch,
    scratch,
    soft_cap,
    square_root,
    store,
    transpose,
)

MAX_WIDTH = 1024
LOWEST = -1e30
# It divides every head's size.
_TILE_ROWS = max(4, LANES // 2)
# From one cell of a block to the next. The odd line spreads cells over the cache.
_STRIDE = MAX_WIDTH + 16
# A block's largest weight as an integer, and the length of a column of values that keeps their product within 32 bits.
_TOP_WEIGHT = 16_000
_VALUE_LENGTH = SHORT_LENGTH * LONG_LENGTH / (_TOP_WEIGHT * np.sqrt(BLOCK_KEYS))
# How far, in powers of two, a block's reference score may lie under the highest score so far.
_REFERENCE_RANGE = 20
_START, _END, _SCALE, _MAXIMUM, _REFERENCE, _DENOMINATOR, _SOFTMAX_SIZE = range(0, 7 * PANEL, PANEL)


def _block_product(row_stride: int, word_stride: int) -> Any:
    add_tile = tile_product(row_stride, word_stride, [_TILE_ROWS])

    def add_block(sums: Floats, rows: Floats, scales: Floats, columns: Floats, words: int, in_integers: bool) -> None:
        for row in range(0, len(scales), _TILE_ROWS):
            operands = sums[row * PANEL :], rows[row * row_stride :], scales[row : row + _TILE_ROWS]
            if in_integers:
                add_tile(*operands, columns.view(np.int16), words, None)
            else:
                add_tile(*operands, columns, words, None)

    return inner(add_block)


_add_scores, _add_values = _block_product(_STRIDE, 1), _block_product(1, _STRIDE)


@parallel
def attend_tiles(
    index: int, queries: Floats, memory: Cache, scale: float, cap: float, plan: AttentionPlan, sums: Floats
) -> None:
    (task, key_head), (size, width) = divmod(index, len(memory)), (queries.shape[2], memory.shape[2])
    first, last, begin = plan.wide[task, 0], plan.wide[task, 1], plan.wide[task, 2]
    group, end, in_integers = queries.shape[1] // len(memory), plan.ends[last - 1], plan.wide[task, 3] != 0
    count, words = (last - first) * group, -(-size // PANEL) * LANES if in_integers else size
    partials, heads = scratch(count).view(np.int32), scratch(count).view(np.int32)
    for query in range(count):
        partials[query], heads[query] = first + query // group, key_head * group + query % group
        _prefetch_all(queries[plan.rows[partials[query]], heads[query]])
    prefetch_cells(memory[key_head], plan.cells[begin : min(end, begin + BLOCK_KEYS)])
    # A panel's state is its queries, their outputs and their softmax state.
    panels, outputs, softmax = -(-count // PANEL), words * PANEL, (words + width - size) * PANEL
    state = scratch(panels * (softmax + _SOFTMAX_SIZE)).reshape(panels, softmax + _SOFTMAX_SIZE)
    block, scores = scratch(BLOCK_KEYS * _STRIDE), scratch(BLOCK_KEYS * PANEL)
    key_scales, value_scales = scratch(BLOCK_KEYS), scratch(width - size)
    _clear(state)
    for start in range(0, count, LANES):
        columns, used = state[start // PANEL, start % PANEL :], min(LANES, count - start)
        for lane in range(LANES):
            # Spare columns repeat the last query.
            query = start + min(lane, used - 1)
            partial, column = partials[query], columns[softmax + lane :]
            numbers = queries[plan.rows[partial], heads[query]]
            column[_SCALE] = scale * _to_words(numbers, LONG_LENGTH, in_integers, block[lane * _STRIDE :])
            column[_START], column[_END] = plan.starts[partial] - begin, plan.ends[partial] - begin
            column[_MAXIMUM] = column[_REFERENCE] = LOWEST
            _prefetch_all(sums[partial, heads[query]])
        for i in range(0, words, LANES):
            transpose(block[i:], _STRIDE, columns[i * PANEL :], PANEL)
    for start in range(begin, end, BLOCK_KEYS):
        _gather(memory[key_head], plan.cells[start:end], in_integers, block, key_scales, value_scales)
        for panel in range(panels):
            keys = min(BLOCK_KEYS, plan.ends[partials[min(count, (panel + 1) * PANEL) - 1]] - start)
            if keys > 0:
                # The scores of the padding are masked, whatever they are.
                own, padded = state[panel], -(-keys // _TILE_ROWS) * _TILE_ROWS
                weights = scores[: padded * PANEL]
                _clear(weights)
                _add_scores(weights, block, key_scales[:padded], own, words, in_integers)
                _to_weights(weights, start - begin, cap, own[softmax:], own[outputs:softmax], in_integers)
                depth = (keys + 1) // 2 if in_integers else keys
                _add_values(own[outputs:], block[size:], value_scales, weights, depth, in_integers)
    for start in range(0, count, LANES):
        columns = state[start // PANEL, start % PANEL :]
        for i in range(0, width - size, LANES):
            transpose(columns[outputs + i * PANEL :], PANEL, block[i:], _STRIDE)
        for lane in range(min(LANES, count - start)):
            result = sums[partials[start + lane], heads[start + lane]]
            for i in range(0, width - size, LANES):
                store(result, i, load(block, lane * _STRIDE + i))
            result[-2], result[-1] = columns[softmax + _DENOMINATOR + lane], columns[softmax + _REFERENCE + lane]


@inner
def _prefetch_all(numbers: Any) -> None:
    for i in range(0, len(numbers), 32 if numbers.itemsize == 2 else 16):
        prefetch(numbers, i)


@inner
def prefetch_cells(memory: Cache, cells: Indices) -> None:
    for index in range(len(cells)):
        _prefetch_all(memory[cells[index]])


@inner
def _clear(numbers: Floats) -> None:
    for i in range(0, numbers.size, LANES):
        store(numbers, i, full(0))


@inner
def _to_words(numbers: Any, length: int, in_integers: bool, out: Floats) -> Any:
    """A query or a key. Returns its scale."""
    if not in_integers:
        for i in range(0, len(numbers), LANES):
            store(out, i, load(numbers, i))
        return np.float32(1)
    scale = scale_of(numbers, 2, length)
    for i in range(0, len(numbers), PANEL):
        second = load(numbers, i + LANES) if i + LANES < len(numbers) else full(0)
        store(out, i // 2, pair(load(numbers, i) * full(1 / scale), second * full(1 / scale)))
    return scale


@inner
def _gather(
    memory: Cache,
    cells: Indices,
    in_integers: bool,
    block: Floats,
    key_scales: Floats,
    value_scales: Floats,
) -> None:
    """Copy one block of cells, and prefetch the next. As integers, a word of values has those of two cells."""
    count, width = min(BLOCK_KEYS, len(cells)), memory.shape[1]
    size = width - len(value_scales)
    for key in range(count):
        cell = memory[cells[key]]
        prefetch_cells(memory, cells[key + BLOCK_KEYS : key + BLOCK_KEYS + 1])
        key_scales[key] = _to_words(cell[:size], SHORT_LENGTH, in_integers, block[key * _STRIDE :])
        for i in range(size, width, LANES):
            store(block, key * _STRIDE + i, load(cell, i))
    for i in range(size, width, LANES):
        scale = full(1)
        if in_integers:
            squares = full(0)
            for key in range(count):
                squares = squares + load(block, key * _STRIDE + i) * load(block, key * _STRIDE + i)
            scale = square_root(squares) * full(1 / _VALUE_LENGTH) + full(LEAST_SCALE)
            inverse, scale = full(1) / scale, scale * full(1 / _TOP_WEIGHT)
            for key in range(0, count, 2):
                second = load(block, (key + 1) * _STRIDE + i) if key + 1 < count else full(0)
                store(block, key // 2 * _STRIDE + i, pair(load(block, key * _STRIDE + i) * inverse, second * inverse))
        store(value_scales, i - size, scale)


@inner
def _to_weights(
    scores: Floats, first_key: int, cap: float, softmax: Floats, outputs: Floats, in_integers: bool
) -> None:
    """One step of online softmax, in place.

    Weights are relative to the block's own highest score, so that they fill the integers' range. `outputs` and the
    denominator are rescaled to that reference.
    """
    keys, hidden = len(scores) // PANEL, full(-np.inf)
    for half in range(0, PANEL, LANES):
        start, end, scale = load(softmax, _START + half), load(softmax, _END + half), load(softmax, _SCALE + half)
        top = hidden
        for key in range(keys):
            score, place = load(scores, key * PANEL + half) * scale, full(first_key + key)
            score = if_less(place, end, if_less(place, start, hidden, soft_cap(score, cap)), hidden)
            store(scores, key * PANEL + half, score)
            top = larger(top, score)
        maximum = larger(load(softmax, _MAXIMUM + half), top)
        # A block that a query does not see leaves its state as it is, to the last bit.
        earlier, weights = load(softmax, _REFERENCE + half), full(0)
        reference = if_less(top, full(LOWEST), earlier, larger(top, maximum - full(_REFERENCE_RANGE)))
        for key in range(0, keys, 2):
            first = exp2(load(scores, key * PANEL + half) - reference)
            second = exp2(load(scores, (key + 1) * PANEL + half) - reference)
            weights = weights + (first + second)
            if in_integers:
                store(scores, key // 2 * PANEL + half, pair(first * full(_TOP_WEIGHT), second * full(_TOP_WEIGHT)))
            else:
                store(scores, key * PANEL + half, first)
                store(scores, (key + 1) * PANEL + half, second)
        keep = exp2(earlier - reference)
        for i in range(half, len(outputs), PANEL):
            store(outputs, i, load(outputs, i) * keep)
        store(softmax, _MAXIMUM + half, maximum)
        store(softmax, _REFERENCE + half, reference)
        store(softmax, _DENOMINATOR + half, weights + keep * load(softmax, _DENOMINATOR + half))
