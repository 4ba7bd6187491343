"""Decoder layers of the Llama design, one after another without a return to Python."""

from typing import Any, NamedTuple

import numpy as np
from numba import typed

from inferq_worker.engines.common.cells import Indices
from inferq_worker.engines.kernels.attention import attend
from inferq_worker.engines.kernels.compiler import kernel, parallel
from inferq_worker.engines.kernels.plan import AttentionPlan
from inferq_worker.engines.kernels.products import ADD, GATE, STORE, Matrices, multiply
from inferq_worker.engines.kernels.rows import inverse_rms, rows_of, tasks_for
from inferq_worker.engines.kernels.vectors import LANES, Cache, Floats, load, store


class Layer(NamedTuple):
    # Queries, keys and values.
    heads: Matrices
    output: Matrices
    gate_and_up: Matrices
    down: Matrices
    # The weights of the norms before attention and before the MLP.
    norms: Floats
    # Those for each query and each key, or none.
    head_norms: Floats
    epsilon: float
    scale: float


@kernel
def list_of(layer: Layer) -> Any:
    """A kernel takes a list as one pointer. Called from Python, its methods would compile at every start."""
    layers = typed.List()
    layers.append(layer)
    return layers


@kernel
def append(layers: Any, layer: Layer) -> None:
    layers.append(layer)


@kernel
def run_layers(
    hidden: Floats,
    layers: Any,
    with_mlp: bool,
    terms: int,
    angles: tuple[Floats, Floats],
    memory: Cache,
    cells: Indices,
    plan: AttentionPlan,
    kept: Indices,
) -> Floats:
    """Overwrites `hidden`, and returns the `kept` rows. The others need only the last layer's keys and values.

    `memory` has each layer's cache, and `cells` are the rows' own places in it.
    """
    rows, none = np.arange(len(hidden)), np.empty(0, np.float32)
    bounds, size = np.array([0, len(rows)]), angles[0].shape[1]
    # numba would compile `multiply` again for each constant.
    keep, add, gate = np.array([STORE, ADD, GATE])
    for index, layer in enumerate(layers):
        heads = np.empty((len(rows), layer.heads.scales.shape[1]), np.float32)
        multiply(hidden, rows, bounds, layer.heads, layer.norms[0], layer.epsilon, terms, keep, heads)
        by_head = heads.reshape(len(rows), -1, size)
        queries = np.empty((len(rows), by_head.shape[1] - 2 * memory.shape[1], size), np.float32)
        arguments = by_head, *angles, layer.head_norms, layer.epsilon, memory[index], cells, queries
        _rotate_and_cache(tasks_for(len(rows)), arguments)
        attended = attend(queries, memory[index], layer.scale, 0.0, none, plan).reshape(len(rows), -1)
        if index == len(layers) - 1:
            hidden, rows, bounds = hidden[kept], kept, np.array([0, len(kept)])
        multiply(attended, rows, bounds, layer.output, none, 0.0, terms, add, hidden)
        if with_mlp:
            every, gated = np.arange(len(rows)), np.empty((len(rows), len(layer.down.factors)), np.float32)
            multiply(hidden, every, bounds, layer.gate_and_up, layer.norms[1], layer.epsilon, terms, gate, gated)
            multiply(gated, every, bounds, layer.down, none, 0.0, terms, add, hidden)
    return hidden


@parallel
def _rotate_and_cache(
    task: int,
    heads: Floats,
    cos: Floats,
    sin: Floats,
    norms: Floats,
    epsilon: float,
    memory: Cache,
    cells: Indices,
    queries: Floats,
) -> None:
    """Takes [rows, query then key then value heads, size]. Rotates queries and keys, and caches keys and values."""
    query_heads, key_heads, size = queries.shape[1], len(memory), heads.shape[2]
    half = size // 2
    for row in rows_of(task, len(heads)):
        for head in range(query_heads + key_heads):
            source, is_key = heads[row, head], head >= query_heads
            if len(norms):
                scale, weights = inverse_rms(source, epsilon), norms[int(is_key)]
                for i in range(size):
                    source[i] *= scale * weights[i]
            for i in range(0, half, LANES):
                first, second = load(source, i), load(source, half + i)
                c, s = load(cos, row * size + i), load(sin, row * size + i)
                store(source, i, first * c - second * s)
                store(source, half + i, second * c + first * s)
            for i in range(0, size, LANES):
                if is_key:
                    cell = memory[head - query_heads, cells[row]]
                    store(cell, i, load(source, i))
                    store(cell, size + i, load(source, key_heads * size + i))
                else:
                    store(queries[row, head], i, load(source, i))
