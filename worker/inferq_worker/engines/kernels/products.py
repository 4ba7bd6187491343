"""Matrix products in 16-bit or 8-bit integers, from floats to floats. docs/kernels.md explains the layout."""

from typing import NamedTuple

import numpy as np

from inferq_worker.engines.common.cells import Indices
from inferq_worker.engines.kernels.compiler import inner, kernel, parallel, thread_count
from inferq_worker.engines.kernels.microkernel import PANEL, TILE_ROWS, tile_product
from inferq_worker.engines.kernels.quantize import BLOCK_WORDS, Integers, quantize_rows
from inferq_worker.engines.kernels.rows import tasks_for
from inferq_worker.engines.kernels.vectors import LANES, Floats, full, load, scratch, silu, store

# What becomes of the results. GATE stores SiLU of their first half, times their second.
STORE, ADD, GATE = range(3)
# A task's sums, and one block of weights, stay in the first-level cache.
_TASK_ROWS = 144
# A task's weights stay in the cache for the next chunk of rows.
_TASK_BYTES = 2**21
_PREFETCH_BYTES = 4096

_add_tile = tile_product(BLOCK_WORDS, 1, range(1, TILE_ROWS + 1))


class Matrices(NamedTuple):
    """One matrix, or one for each expert. Inputs are padded to whole registers, and outputs to whole panels."""

    # [matrices, outputs / PANEL, words, PANEL, a word's numbers]
    panels: Integers
    # Both [matrices, outputs].
    scales: Floats
    bias: Floats
    # Rows are multiplied by these, and rotated in runs of this size, before they are rounded to this array's type.
    factors: Floats
    rotation: int
    row_type: Integers


@kernel
def multiply(
    rows: Floats,
    sources: Indices,
    bounds: Indices,
    matrices: Matrices,
    norm: Floats,
    epsilon: float,
    terms: int,
    ending: int,
    out: Floats,
) -> None:
    """Result r is rows[sources[r]] times matrix m, for r from bounds[m] to bounds[m + 1].

    Rows first get an RMS norm, if `norm` has weights for one. Each is then rounded to a sum of `terms` rows of
    integers. Its result does not depend on the other rows.
    """
    _, panels, words, _, word_size = matrices.panels.shape
    blocks, count = -(-words // BLOCK_WORDS), len(sources)
    integers = np.empty((terms, blocks, count, BLOCK_WORDS * word_size), matrices.row_type.dtype)
    scales, offsets = np.empty((terms, blocks, count), np.float32), np.empty(count, np.float32)
    rounding = matrices.factors, matrices.rotation, norm, epsilon
    quantize_rows(tasks_for(count), (rows, sources, *rounding, integers, scales, offsets))
    # Each has a matrix, and a range of its rows.
    chunks, used = np.empty((count, 3), np.int64), 0
    for matrix in range(len(bounds) - 1):
        first, length = bounds[matrix], bounds[matrix + 1] - bounds[matrix]
        parts = -(-length // _TASK_ROWS)
        for part in range(parts):
            chunks[used] = matrix, first + length * part // parts, first + length * (part + 1) // parts
            used += 1
    wanted = thread_count() * -(-matrices.panels.strides[0] // (_TASK_BYTES * thread_count()))
    ranges = min(panels // (2 if ending == GATE else 1), wanted)
    _multiply(used * ranges, (integers, scales, offsets, chunks[:used], ranges, matrices, ending, out))


@parallel
def _multiply(
    task: int,
    integers: Integers,
    scales: Floats,
    offsets: Floats,
    chunks: Indices,
    ranges: int,
    matrices: Matrices,
    ending: int,
    out: Floats,
) -> None:
    part, chunk = divmod(task, len(chunks))
    matrix, first, last = chunks[chunk, 0], chunks[chunk, 1], chunks[chunk, 2]
    width = out.shape[1] // PANEL
    sums = scratch((last - first) * PANEL)
    for place in range(width * part // ranges, width * (part + 1) // ranges):
        # Gating takes a panel of each half. The first waits in `out` for the second.
        for panel in range(place, matrices.panels.shape[1], width):
            _multiply_panel(integers, scales, first, last, matrices.panels[matrix, panel], sums)
            for i in range(0, PANEL, LANES):
                scale = load(matrices.scales[matrix], panel * PANEL + i)
                bias = load(matrices.bias[matrix], panel * PANEL + i)
                for row in range(first, last):
                    value = (load(sums, (row - first) * PANEL + i) - full(offsets[row])) * scale + bias
                    target = (row * width + place) * PANEL + i
                    if ending == ADD:
                        value = value + load(out, target)
                    elif panel > place:
                        value = value * silu(load(out, target))
                    store(out, target, value)


@inner
def _multiply_panel(integers: Integers, scales: Floats, first: int, last: int, panel: Integers, sums: Floats) -> None:
    for i in range(0, len(sums), LANES):
        store(sums, i, full(0))
    tiles = -(-(last - first) // TILE_ROWS)
    size, longer = divmod(last - first, tiles)
    # The tiles share the prefetching of later weights, so that memory is read at an even pace.
    stride = -(-panel.strides[0] // tiles)
    for term, block in np.ndindex(scales.shape[:2]):
        weights, row = panel[block * BLOCK_WORDS : (block + 1) * BLOCK_WORDS], first
        for tile in range(tiles):
            end = row + size + (tile < longer)
            ahead = (_PREFETCH_BYTES if tiles == 1 else BLOCK_WORDS * panel.strides[0]) + tile * len(weights) * stride
            tile_sums, prefetch = sums[(row - first) * PANEL :], (ahead, stride)
            _add_tile(
                tile_sums, integers[term, block, row], scales[term, block, row:end], weights, len(weights), prefetch
            )
            row = end
