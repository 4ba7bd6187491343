"""A row of logits that stays on its device. The host gets its likeliest tokens, and fetches more only if it must."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]
# Sampling first picks a block of this many tokens. A running sum over all of them would take longer than the rest.
BLOCK_TOKENS = 256


@dataclass(frozen=True)
class Shortlist:
    # In the vocabulary's order. No other token has a higher logit than the lowest of these.
    tokens: NDArray[np.int32]
    logits: Logits
    # The whole row's length.
    size: int
    # Each block's sum of exp((logit - the highest) / temperature), if the row is to be sampled.
    block_weights: Logits | None
    fetch: Callable[[slice | list[int]], Logits]

    def whole(self) -> Logits:
        return self.fetch(slice(None))

    def spread(self) -> Logits:
        """As a whole row, with minus infinity for the tokens left out."""
        row = np.full(self.size, -np.inf, np.float32)
        row[self.tokens] = self.logits
        return row
