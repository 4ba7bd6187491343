"""Rows of floats as 8-bit integers with a scale each, and their products as floats again."""

import numpy as np
from numpy.typing import NDArray

from inferq_worker.engines.kernels.compiler import kernel, parallel
from inferq_worker.engines.kernels.rows import rows_of, tasks_for
from inferq_worker.engines.kernels.vectors import (
    LANES,
    Floats,
    full,
    hadamard,
    highest_lane,
    larger,
    load,
    scratch,
    store,
    total,
)

Bytes = NDArray[np.int8]


@kernel
def quantize(rows: Floats, factors: Floats) -> tuple[Bytes, Floats]:
    """Each row is multiplied by `factors`, and then rotated, so that no outlier sets the scale for all the rest.

    The rotation is the same for all rows of one width, which is whole registers. So it changes no dot product.
    """
    out, scales = np.empty(rows.shape, np.int8), np.empty(len(rows), np.float32)
    _quantize(tasks_for(len(rows)), (rows, factors, out, scales))
    return out, scales


@parallel
def _quantize(task: int, rows: Floats, factors: Floats, out: Bytes, scales: Floats) -> None:
    width = len(factors)
    block = width & -width
    turned = scratch(width)
    for row in rows_of(task, len(rows)):
        for i in range(0, width, LANES):
            store(turned, i, hadamard(load(rows, row * width + i) * load(factors, i)))
        half = LANES
        while half < block:
            for start in range(0, width, 2 * half):
                for i in range(start, start + half, LANES):
                    first, second = load(turned, i), load(turned, i + half)
                    store(turned, i, first + second)
                    store(turned, i + half, first - second)
            half *= 2
        peak, poison = full(1e-30), full(0)
        for i in range(0, width, LANES):
            number = load(turned, i)
            peak, poison = larger(peak, larger(number, full(0) - number)), poison + number * full(0)
        # A row that is not finite gets a scale that is not.
        step = (highest_lane(peak) + total(poison)) / np.float32(127)
        inverse = np.float32(1) / step
        for i in range(width):
            out[row, i] = np.int32(np.rint(turned[i] * inverse))
        scales[row] = step / np.sqrt(block)


@kernel
def rescale(products: NDArray[np.int32], row_scales: Floats, column_scales: Floats, bias: Floats) -> Floats:
    out = np.empty(products.shape, np.float32)
    _rescale(tasks_for(len(out)), (products, row_scales, column_scales, bias, out))
    return out


@parallel
def _rescale(
    task: int, products: NDArray[np.int32], row_scales: Floats, column_scales: Floats, bias: Floats, out: Floats
) -> None:
    for row in rows_of(task, len(out)):
        scale = row_scales[row]
        for i in range(len(bias)):
            out[row, i] = np.float32(products[row, i]) * scale * column_scales[i] + bias[i]
