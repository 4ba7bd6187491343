"""The work between a decoder layer's matrix products, in one pass over the rows each."""

import numpy as np

from inferq_worker.engines.common.cells import Indices
from inferq_worker.engines.kernels.compiler import inner, kernel, parallel
from inferq_worker.engines.kernels.vectors import LANES, Floats, load, silu, store

_TASK_ROWS = 8


@inner
def tasks_for(rows: int) -> int:
    return -(-rows // _TASK_ROWS)


@inner
def rows_of(task: int, rows: int) -> range:
    return range(task * _TASK_ROWS, min(rows, (task + 1) * _TASK_ROWS))


@kernel
def normalize(rows: Floats, weight: Floats, epsilon: float) -> Floats:
    out = np.empty_like(rows)
    _normalize(tasks_for(len(rows)), (rows, weight, epsilon, out))
    return out


@parallel
def _normalize(task: int, rows: Floats, weight: Floats, epsilon: float, out: Floats) -> None:
    for row in rows_of(task, len(rows)):
        _normalize_row(rows[row], weight, epsilon, out[row])


@inner
def _normalize_row(row: Floats, weight: Floats, epsilon: float, out: Floats) -> None:
    squares = np.float32(0)
    for i in range(len(row)):
        squares += row[i] * row[i]
    scale = np.float32(1 / np.sqrt(squares / len(row) + epsilon))
    for i in range(len(row)):
        out[i] = row[i] * scale * weight[i]


@kernel
def gate(rows: Floats) -> Floats:
    """SiLU of each row's first half, times its second. The halves are whole registers."""
    out = np.empty((len(rows), rows.shape[1] // 2), np.float32)
    _gate(tasks_for(len(rows)), (rows, out))
    return out


@parallel
def _gate(task: int, rows: Floats, out: Floats) -> None:
    width = out.shape[1]
    for row in rows_of(task, len(rows)):
        for i in range(0, width, LANES):
            x, up = load(rows, 2 * row * width + i), load(rows, (2 * row + 1) * width + i)
            store(out, row * width + i, up * silu(x))


@kernel
def rotate_and_cache(
    heads: Floats, cos: Floats, sin: Floats, norms: Floats, epsilon: float, memory: Floats, cells: Indices
) -> Floats:
    """Takes [rows, query then key then value heads, size]. Puts keys and values in their cells, and returns queries.

    Queries and keys are rotated, after `norms`, if it is not empty, has given the weights to normalize each with.
    """
    queries = np.empty((len(heads), heads.shape[1] - 2 * memory.shape[1], heads.shape[2]), np.float32)
    _rotate_and_cache(tasks_for(len(heads)), (heads, cos, sin, norms, epsilon, memory, cells, queries))
    return queries


@parallel
def _rotate_and_cache(
    task: int,
    heads: Floats,
    cos: Floats,
    sin: Floats,
    norms: Floats,
    epsilon: float,
    memory: Floats,
    cells: Indices,
    queries: Floats,
) -> None:
    query_heads, key_heads, size = queries.shape[1], memory.shape[1], heads.shape[2]
    half = size // 2
    for row in rows_of(task, len(heads)):
        for head in range(query_heads + key_heads):
            source, is_key = heads[row, head], head >= query_heads
            target = memory[cells[row], head - query_heads] if is_key else queries[row, head]
            if len(norms):
                _normalize_row(source, norms[int(is_key)], epsilon, source)
            for i in range(0, half, LANES):
                first, second = load(source, i), load(source, half + i)
                c, s = load(cos, row * size + i), load(sin, row * size + i)
                store(target, i, first * c - second * s)
                store(target, half + i, second * c + first * s)
            for i in range(0, size * is_key, LANES):
                store(target, size + i, load(source, key_heads * size + i))
