"""Reduces a step's sampled rows of logits together, on all threads, to what sampling needs of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferq_worker.engines.kernels.compiler import inner, kernel, parallel
from inferq_worker.engines.kernels.vectors import LANES, Floats, exp2, full, highest, if_less, load, total
from inferq_worker.text.shortlist import BLOCK_TOKENS, Shortlist

_MOST_TOKENS = 512
# A list reaches down from the highest logit by at most this many temperatures.
_DEPTH, _BISECTIONS = 16, 4


def shortlists(logits: Floats, temperatures: Sequence[float]) -> list[Shortlist | Floats]:
    """A greedy row stays whole, since finding its token costs no more. So does one that is flat or not finite."""
    rows: list[Shortlist | Floats] = list(logits)
    if any(temperatures) and logits.shape[1] % LANES == 0:
        tokens, counts, weights = _reduce(np.ascontiguousarray(logits), np.array(temperatures, np.float32))
        for index in np.flatnonzero(counts):
            row, listed = logits[index], tokens[index, : counts[index]]
            rows[index] = Shortlist(listed, row[listed], len(row), weights[index], row.__getitem__)
    return rows


@kernel
def _reduce(logits: Floats, temperatures: Floats) -> tuple[NDArray[np.int32], NDArray[np.int32], Floats]:
    rows, size = logits.shape
    tokens, counts = np.empty((rows, _MOST_TOKENS), np.int32), np.zeros(rows, np.int32)
    weights = np.empty((rows, -(-size // BLOCK_TOKENS)), np.float32)
    _reduce_row(rows, (logits, temperatures, tokens, counts, weights))
    return tokens, counts, weights


@parallel
def _reduce_row(
    index: int,
    logits: Floats,
    temperatures: Floats,
    tokens: NDArray[np.int32],
    counts: NDArray[np.int32],
    weights: Floats,
) -> None:
    temperature = temperatures[index]
    if not temperature:
        return
    row, top, rate = logits[index], highest(logits[index]), full(np.log2(np.e) / temperature)
    for block in range(weights.shape[1]):
        weight = full(0)
        for i in range(block * BLOCK_TOKENS, min(len(row), (block + 1) * BLOCK_TOKENS), LANES):
            weight = weight + exp2((load(row, i) - full(top)) * rate)
        weights[index, block] = total(weight)
        if not np.isfinite(weights[index, block]):
            return
    floor, step = top, _DEPTH * temperature
    for _ in range(_BISECTIONS):
        step /= 2
        # As a float32, so that the count and the list agree.
        lower: Any = np.float32(floor - step)
        if _count_above(row, lower) <= _MOST_TOKENS:
            floor = lower
    count = 0
    for start in range(0, len(row), 4 * LANES):
        if _count_above(row[start : start + 4 * LANES], floor):
            for token in range(start, min(len(row), start + 4 * LANES)):
                if floor < row[token] and count < _MOST_TOKENS:
                    tokens[index, count] = token
                    count += 1
    counts[index] = count


@inner
def _count_above(numbers: Floats, floor: float) -> float:
    count = full(0)
    for i in range(0, len(numbers), LANES):
        count = count + if_less(full(floor), load(numbers, i), full(1), full(0))
    found: float = total(count)
    return found
