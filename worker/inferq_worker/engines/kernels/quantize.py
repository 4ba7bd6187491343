"""Floats as the integers of a matrix product: weights with a scale for each output, and rows with one for each block."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferq_worker.engines.common.cells import Indices
from inferq_worker.engines.kernels.compiler import inner, kernel, parallel
from inferq_worker.engines.kernels.microkernel import BLOCK_WORDS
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

# The longest that a 16-bit block may be, as a vector. By Cauchy-Schwarz, a dot product of two then fits in 32 bits.
_WEIGHT_LENGTH, _ROW_LENGTH = 32_700, 65_500
# Below this, a block's squares could underflow and hide its length.
_LEAST_SCALE = 1e-20
# What makes a signed byte unsigned.
_ZERO_POINT = 128


@kernel
def quantize_weights(weights: Floats, factors: Floats, rotation: int, out: Integers) -> Floats:
    """Fills `out`, and returns the scales. Rows are whole registers."""
    scales = np.empty(len(weights), np.float32)
    _quantize_weights(tasks_for(len(weights)), (weights, factors, rotation, out, scales))
    return scales


@parallel
def _quantize_weights(task: int, weights: Floats, factors: Floats, rotation: int, out: Integers, scales: Floats) -> None:
    width, limits = len(factors), np.iinfo(out.dtype)
    line = scratch(width)
    for row in rows_of(task, len(weights)):
        _transform(weights[row], factors, factors[:0], rotation, line)
        scale = np.float32(0)
        for start in range(0, width, 2 * BLOCK_WORDS):
            scale = np.maximum(scale, _scale_of(line[start : start + 2 * BLOCK_WORDS], out.itemsize, _WEIGHT_LENGTH))
        if out.itemsize == 2:
            # Under a power of two, all but the smallest bfloat16 weights are whole numbers already.
            scale = np.float32(2.0 ** np.ceil(np.log2(scale)))
        scales[row] = scale
        for i in range(0, width, LANES):
            whole = nearest(load(line, i) * full(1 / scale))
            store(out, row * width + i, whole + full(0 if limits.min else _ZERO_POINT))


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
    """Rounds rows[sources] into `out`, [blocks, rows, a block], after an RMS norm if `norm` has weights for one.

    `offsets` gets what the zero point of unsigned weights adds to each of a row's products.
    """
    blocks, count, block_size = out.shape
    line = scratch(len(factors))
    for row in rows_of(task, count):
        source = rows[sources[row]]
        _transform(source, factors, norm, rotation, line)
        row_scale = inverse_rms(source, epsilon) if len(norm) else np.float32(1)
        offset = full(0)
        for block in range(blocks):
            numbers = line[block * block_size : (block + 1) * block_size]
            scale = _scale_of(numbers, out.itemsize, _ROW_LENGTH)
            scales[block, row] = scale * row_scale
            for i in range(0, len(numbers), LANES):
                whole = nearest(load(numbers, i) * full(1 / scale))
                store(out, (block * count + row) * block_size + i, whole)
                if out.itemsize == 1:
                    offset = offset + whole * full(scale)
        offsets[row] = total(offset) * row_scale * _ZERO_POINT


@kernel
def restore_weights(integers: Floats, scales: Floats, factors: Floats, rotation: int, unsigned: bool) -> Floats:
    """Undoes `quantize_weights`, given the inverse of its factors. The rotation is its own inverse."""
    out = (integers - np.float32(unsigned * _ZERO_POINT)) * scales.reshape(-1, 1)
    for row in range(len(out)):
        _rotate(out[row], rotation)
    restored: Floats = out * factors
    return restored


@inner
def _scale_of(block: Floats, item_bytes: int, length: int) -> Any:
    """A block that is not finite gets a scale that is not."""
    peak = squares = full(0)
    for i in range(0, len(block), LANES):
        square = load(block, i) * load(block, i)
        peak, squares = larger(peak, square), squares + square
    by_peak = highest_lane(peak) * np.float32(1 / (127 if item_bytes == 1 else 32_700) ** 2)
    by_length = total(squares) * np.float32(1 / length**2)
    return np.sqrt(by_peak if by_peak > by_length else by_length) + np.float32(_LEAST_SCALE)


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
