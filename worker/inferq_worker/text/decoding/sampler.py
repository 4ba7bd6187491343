"""Picks the next token. Each job has its own generator, so its answer does not depend on its neighbours."""

import numpy as np

from inferq_shared.errors import InferqError
from inferq_shared.protocol.text.requests import TextRequest
from inferq_worker.text.model import Logits

# Below this, sampling picks the likeliest token anyway, and dividing by it overflows.
_GREEDY_TEMPERATURE = 1e-5
_BLOCK_TOKENS = 256


class Sampler:
    def __init__(self, request: TextRequest, index: int = 0) -> None:
        self._temperature = request.temperature
        self._top_k = request.top_k
        self._top_p = request.top_p
        self._min_p = request.min_p
        self._random = np.random.default_rng(None if request.seed is None else [request.seed % 2**64, index])

    def pick(self, logits: Logits) -> int:
        best = likeliest(logits)
        if self._temperature < _GREEDY_TEMPERATURE:
            return best
        weights = np.exp((logits - logits[best]) / np.float32(self._temperature))
        if floor := max(self._min_p, self._lowest_kept(weights)):
            weights *= weights >= floor
        # A running sum over the whole vocabulary would take longer than all the rest.
        block, rest = _locate(
            np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK_TOKENS)), self._random.random()
        )
        start = block * _BLOCK_TOKENS
        return start + _locate(weights[start : start + _BLOCK_TOKENS], rest)[0]

    def skip(self) -> None:
        """Every token takes one random number, sampled or not, so that a seed's answer can resume at any point."""
        self._random.random()

    def _lowest_kept(self, weights: Logits) -> float:
        """The smallest weight that survives top_k and then top_p."""
        if cut := 0 < self._top_k < len(weights):
            weights = np.partition(weights, -self._top_k)[-self._top_k :]
        if self._top_p == 1:
            return float(weights.min()) if cut else 0
        total = float(weights.sum())
        # Weights below this sum to less than top_p leaves out, so they need no sorting. The largest weight is 1.
        floor = min(1.0, total * (1 - self._top_p) / len(weights))
        ranked = np.sort(weights[weights >= floor])[::-1]
        last = ranked.cumsum(dtype=np.float64).searchsorted(total * self._top_p)
        return float(ranked[min(int(last), len(ranked) - 1)])


def likeliest(logits: Logits) -> int:
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):
        raise InferqError("The model's logits are not finite: check its weights and dtype.", "engine_error")
    return best


def _locate(weights: Logits, fraction: float) -> tuple[int, float]:
    """With the weights laid end to end: the one that lies this far along, and how far along it that is."""
    ends = weights.cumsum(dtype=np.float64)
    point = min(fraction, 1 - 1e-12) * ends[-1]
    index = int(ends.searchsorted(point, side="right"))
    return index, max(0.0, float(1 - (ends[index] - point) / weights[index]))
