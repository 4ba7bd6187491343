"""Picks the next token. Each job has its own generator, so its answer does not depend on its neighbours."""

from collections.abc import Callable

import numpy as np

from inferq_shared.errors import InferqError
from inferq_shared.protocol.text.requests import TextRequest
from inferq_worker.text.model import Logits
from inferq_worker.text.shortlist import BLOCK_TOKENS, Shortlist

# Below this, sampling picks the likeliest token anyway, and dividing by it overflows.
_GREEDY_TEMPERATURE = 1e-5


class Sampler:
    def __init__(self, request: TextRequest, index: int = 0) -> None:
        self.temperature = request.temperature if request.temperature >= _GREEDY_TEMPERATURE else 0
        self._top_k = request.top_k
        self._top_p = request.top_p
        self._min_p = request.min_p
        self._random = np.random.default_rng(None if request.seed is None else [request.seed % 2**64, index])

    def pick(self, logits: Logits) -> int:
        best = likeliest(logits)
        if not self.temperature:
            return best
        weights = self._weights(logits, logits[best])
        if floor := max(self._min_p, self._lowest_kept(weights)):
            weights *= weights >= floor
        sums = np.add.reduceat(weights, np.arange(0, len(weights), BLOCK_TOKENS))
        return self._draw(sums, weights.__getitem__)

    @property
    def needs_total(self) -> bool:
        """Whether a draw depends on the sum of all weights, which a shortlist has only for unchanged logits."""
        return bool(self.temperature) and self._top_k <= 0 and (self._top_p < 1 or not self._min_p)

    def pick_shortlisted(self, row: Shortlist, scores: Logits) -> int | None:
        """The token that `pick` would give, or None if that takes the whole row.

        `scores` are the row's logits, or those after changes that raise no token's.
        """
        top, ceiling = scores.max(), row.logits.min()
        if not ceiling < top < np.inf:
            return None
        if not self.temperature:
            return int(row.tokens[scores.argmax()])
        weights, beyond = self._weights(scores, top), self._weights(ceiling, top)
        sums = row.block_weights if scores is row.logits else None
        unlisted = 0.0
        if self._top_k > 0:
            if np.count_nonzero(weights > beyond) < self._top_k:
                return None
        elif self._top_p < 1:
            if sums is None:
                return None
            unlisted = max(0.0, float(sums.sum() - weights.sum()))
        if (floor := max(self._min_p, self._lowest_kept(weights, unlisted))) > beyond:
            return int(row.tokens[_locate(weights * (weights >= floor), self._random.random())[0]])
        if sums is None or self._min_p or self._top_p < 1:
            return None
        return self._draw(sums, lambda block: self._weights(row.fetch(block), top))

    def skip(self) -> None:
        """Every token takes one random number, sampled or not, so that a seed's answer can resume at any point."""
        self._random.random()

    def _weights(self, logits: Logits, top: np.float32) -> Logits:
        return np.exp((logits - top) / np.float32(self.temperature))

    def _draw(self, block_sums: Logits, weights_of: Callable[[slice], Logits]) -> int:
        block, rest = _locate(block_sums, self._random.random())
        start = block * BLOCK_TOKENS
        return start + _locate(weights_of(slice(start, start + BLOCK_TOKENS)), rest)[0]

    def _lowest_kept(self, weights: Logits, unlisted: float = 0) -> float:
        """The smallest weight that survives top_k and then top_p. `unlisted` is the sum of any smaller ones."""
        if cut := 0 < self._top_k < len(weights):
            weights = np.partition(weights, -self._top_k)[-self._top_k :]
        if self._top_p == 1:
            return float(weights.min()) if cut else 0
        total = float(weights.sum()) + unlisted
        # Weights below this sum to less than top_p leaves out, so they need no sorting. The largest weight is 1.
        floor = min(1.0, (total * (1 - self._top_p) - unlisted) / len(weights))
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
