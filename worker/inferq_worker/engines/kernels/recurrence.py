"""Layers that carry a state. Sequence s has the rows from bounds[s] to bounds[s + 1], and states[slots[s]]."""

import numpy as np

from inferq_worker.engines.common.cells import Indices
from inferq_worker.engines.kernels.compiler import inner, kernel, parallel
from inferq_worker.engines.kernels.vectors import LANES, Floats, full, load, silu, spread, store

_TASK_CHANNELS = 1024


@kernel
def convolve(
    rows: Floats, taps: Floats, bias: Floats, activate: bool, states: Floats, slots: Indices, bounds: Indices
) -> Floats:
    """A depthwise causal convolution, and SiLU if `activate`. The channels are whole registers.

    Takes [rows, channels], [taps, channels], and each slot's last inputs: [slots, taps - 1, channels].
    """
    out = np.empty_like(rows)
    blocks = -(-rows.shape[1] // _TASK_CHANNELS)
    _convolve(len(slots) * blocks, (blocks, rows, taps, bias, activate, states, slots, bounds, out))
    return out


@parallel
def _convolve(
    task: int,
    blocks: int,
    rows: Floats,
    taps: Floats,
    bias: Floats,
    activate: bool,
    states: Floats,
    slots: Indices,
    bounds: Indices,
    out: Floats,
) -> None:
    sequence, start = task // blocks, task % blocks * _TASK_CHANNELS
    state, own = states[slots[sequence]], rows[bounds[sequence] : bounds[sequence + 1]]
    past, width = state.shape
    end = min(start + _TASK_CHANNELS, width)
    for row in range(len(own)):
        for i in range(start, end, LANES):
            value = load(bias, i)
            for tap in range(past + 1):
                value = value + load(taps, tap * width + i) * _input(state, own, row + tap, i)
            store(out, (bounds[sequence] + row) * width + i, silu(value) if activate else value)
    for row in range(past):
        for i in range(start, end, LANES):
            store(state, row * width + i, _input(state, own, len(own) + row, i))


@inner
def _input(state: Floats, rows: Floats, row: int, channel: int) -> object:
    """From the state's rows followed by the new ones."""
    past, width = state.shape
    return load(state, row * width + channel) if row < past else load(rows, (row - past) * width + channel)


@kernel
def scan(
    queries: Floats,
    keys: Floats,
    values: Floats,
    decays: Floats,
    rates: Floats,
    delta: bool,
    states: Floats,
    slots: Indices,
    bounds: Indices,
) -> Floats:
    """Gated linear attention. For each row and head: S = decay * S + key x update, and the output is query . S.

    The update is rate * value, as in Mamba-2, or by the `delta` rule rate * (value - decay * key . S).
    Takes [rows, key heads, an even key size] twice, [rows, heads, value size], [rows, heads] twice, and the states in
    columns of one register: [slots, heads, value size / LANES, key size, LANES].
    """
    out = np.empty_like(values)
    _scan(len(slots) * values.shape[1], (queries, keys, values, decays, rates, delta, states, slots, bounds, out))
    return out


@parallel
def _scan(
    task: int,
    queries: Floats,
    keys: Floats,
    values: Floats,
    decays: Floats,
    rates: Floats,
    delta: bool,
    states: Floats,
    slots: Indices,
    bounds: Indices,
    out: Floats,
) -> None:
    heads, size = values.shape[1], keys.shape[2]
    sequence, head = task // heads, task % heads
    first, last, key_head = bounds[sequence], bounds[sequence + 1], head // (heads // keys.shape[1])
    for column in range(states.shape[2]):
        state = states[slots[sequence], head, column]
        # Each pass over the state also takes its product with the next key. Two sums of each hide the latency.
        recalled, recalled_odd = full(0), full(0)
        for i in range(0, size * delta, 2):
            recalled = recalled + load(state, i * LANES) * spread(keys[first, key_head], i)
            recalled_odd = recalled_odd + load(state, (i + 1) * LANES) * spread(keys[first, key_head], i + 1)
        for row in range(first, last):
            query, key, following = queries[row, key_head], keys[row, key_head], keys[min(row + 1, last - 1), key_head]
            decay, update = full(decays[row, head]), load(values[row, head], column * LANES)
            if delta:
                update = update - decay * (recalled + recalled_odd)
            update = update * full(rates[row, head])
            recalled = recalled_odd = output = output_odd = full(0)
            for i in range(0, size, 2):
                even = decay * load(state, i * LANES) + update * spread(key, i)
                odd = decay * load(state, (i + 1) * LANES) + update * spread(key, i + 1)
                store(state, i * LANES, even)
                store(state, (i + 1) * LANES, odd)
                output, output_odd = output + even * spread(query, i), output_odd + odd * spread(query, i + 1)
                recalled = recalled + even * spread(following, i)
                recalled_odd = recalled_odd + odd * spread(following, i + 1)
            store(out[row, head], column * LANES, output + output_odd)
