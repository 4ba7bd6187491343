"""Floats as a product's integers: weights with a scale for each output, and rows with one for each block."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferq_worker.engines.common.cells import Indices
from inferq_worker.engines.kernels.compiler import inner, kernel, parallel
from inferq_worker.engines.kernels.microkernel import PANEL
from inferq_worker.engines.kernels.rows import inverse_rms, rows_of, tasks_for
from inferq_worker.engines.kernels.vectors import (
    LANES,
    Floats,
    full,
    hadamard,
    highest_lane,
    larger,
    load,
    nearest,
    scratch,
    store,
    total,
)

Integers = NDArray[np.integer[Any]]

BLOCK_WORDS = 64
# Limits on the lengths of two 16-bit vectors, under which Cauchy-Schwarz keeps their dot product within 32 bits.
SHORT_LENGTH, LONG_LENGTH = 32_700, 65_500
# Below this, a block's squares could underflow and hide its length.
LEAST_SCALE = 1e-20
# What makes a signed byte unsigned.
_ZERO_POINT = 128


@kernel
def quantize_weights(weights: Floats, factors: Floats, rotation: int, panels: Integers, words: Integers) -> Floats:
    """Fills `panels`, and returns the scales. `words` is a view of it, with a number for each word."""
    scales, integers = np.empty(len(weights), np.float32), np.empty(weights.shape, panels.dtype)
    _quantize_panel(len(panels), (weights, factors, rotation, integers, integers.view(words.dtype), words, scales))
    return scales


@parallel
def _quantize_panel(
    panel: int, weights: Floats, factors: Floats, rotation: int, out: Integers, by_row: Any, words: Any, scales: Floats
) -> None:
    width, zero_point = len(factors), full(0 if np.iinfo(out.dtype).min else _ZERO_POINT)
    line = scratch(width)
    for row in range(panel * PANEL, (panel + 1) * PANEL):
        _transform(weights[row], factors, factors[:0], rotation, line)
        scale = np.float32(0)
        for start in range(0, width, 2 * BLOCK_WORDS):
            scale = np.maximum(scale, scale_of(line[start : start + 2 * BLOCK_WORDS], out.itemsize, SHORT_LENGTH))
        if out.itemsize == 2:
            # Under a power of two, all but the smallest bfloat16 weights are whole numbers already.
            scale = np.float32(2.0 ** np.ceil(np.log2(scale)))
        scales[row] = scale
        for i in range(0, width, LANES):
            store(out, row * width + i, nearest(load(line, i) * full(1 / scale)) + zero_point)
    # In squares, since whole columns of a wide matrix would compete for one set of the cache.
    for start in range(0, words.shape[1], PANEL):
        for column in range(PANEL):
            for word in range(start, min(start + PANEL, words.shape[1])):
                words[panel, word, column] = by_row[panel * PANEL + column, word]


@parallel
def quantize_rows(
    task: int,
    rows: Floats,
    sources: Indices,
    factors: Floats,
    rotation: int,
    norm: Floats,
    epsilon: float,
    out: Integers,
    scales: Floats,
    offsets: Floats,
) -> None:
    """Rounds rows[sources] into `out`, [terms, blocks, rows, a block], after an RMS norm if `norm` has weights for one.

    A second term holds what the first leaves over.
    `offsets` gets what the zero point of unsigned weights adds to each of a row's products.
    """
    terms, blocks, count, block_size = out.shape
    line = scratch(len(factors))
    for row in rows_of(task, count):
        source = rows[sources[row]]
        _transform(source, factors, norm, rotation, line)
        row_scale = inverse_rms(source, epsilon) if len(norm) else np.float32(1)
        offset = full(0)
        for term, block in np.ndindex(terms, blocks):
            numbers = line[block * block_size : (block + 1) * block_size]
            scale = scale_of(numbers, out.itemsize, LONG_LENGTH)
            scales[term, block, row] = scale * row_scale
            for i in range(0, len(numbers), LANES):
                whole = nearest(load(numbers, i) * full(1 / scale))
                store(out, ((term * blocks + block) * count + row) * block_size + i, whole)
                if term + 1 < terms:
                    store(numbers, i, load(numbers, i) - whole * full(scale))
                if out.itemsize == 1:
                    offset = offset + whole * full(scale)
        offsets[row] = total(offset) * row_scale * _ZERO_POINT


@kernel
def restore_weights(panels: Integers, scales: Floats, outputs: Indices, factors: Floats, rotation: int) -> Floats:
    """Undoes `quantize_weights` for these outputs, given the inverse of its factors."""
    out = np.empty((len(outputs), len(factors)), np.float32)
    _restore_weights(tasks_for(len(out)), (panels, scales, outputs, factors, rotation, out))
    return out


@parallel
def _restore_weights(
    task: int, panels: Integers, scales: Floats, outputs: Indices, factors: Floats, rotation: int, out: Floats
) -> None:
    _, words, _, word_size = panels.shape
    zero_point = np.float32(0 if np.iinfo(panels.dtype).min else _ZERO_POINT)
    for row in rows_of(task, len(out)):
        (panel, column), line = divmod(outputs[row], PANEL), out[row]
        for i in range(word_size):
            for word in range(words):
                line[word * word_size + i] = np.float32(panels[panel, word, column, i]) - zero_point
        # The rotation is its own inverse.
        _rotate(line, rotation)
        for i in range(0, len(line), LANES):
            store(line, i, load(line, i) * full(scales[outputs[row]]) * load(factors, i))


@inner
def scale_of(block: Any, item_bytes: int, length: int) -> Any:
    """A block that is not finite gets a scale that is not."""
    peak = squares = full(0)
    for i in range(0, len(block), LANES):
        square = load(block, i) * load(block, i)
        peak, squares = larger(peak, square), squares + square
    by_peak = highest_lane(peak) * np.float32(1 / (127 if item_bytes == 1 else 32_700) ** 2)
    by_length = total(squares) * np.float32(1 / length**2)
    return np.sqrt(by_peak if by_peak > by_length else by_length) + np.float32(LEAST_SCALE)


@inner
def _transform(row: Floats, factors: Floats, norm: Floats, rotation: int, out: Floats) -> None:
    for i in range(0, len(out), LANES):
        number = load(row, i) * load(factors, i)
        store(out, i, number * load(norm, i) if len(norm) else number)
    _rotate(out, rotation)


@inner
def _rotate(row: Floats, size: int) -> None:
    """The orthogonal Walsh-Hadamard transform of each run of `size` numbers, or nothing at a size of 0.

    It spreads an outlier over its run, and changes no dot product if both sides get it.
    """
    if not size:
        return
    for i in range(0, len(row), LANES):
        store(row, i, hadamard(load(row, i) * full(1 / np.sqrt(size))))
    half = LANES
    while half < size:
        for start in range(0, len(row), 2 * half):
            for i in range(start, start + half, LANES):
                first, second = load(row, i), load(row, i + half)
                store(row, i, first + second)
                store(row, i + half, first - second)
        half *= 2
