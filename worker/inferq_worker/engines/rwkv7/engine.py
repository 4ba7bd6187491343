"""Keeps a recurrent state for each slot, and advances all that are fed in one pass."""

from collections.abc import Sequence
from itertools import accumulate

import torch

from inferq_worker.engines.base import Feed, Logits
from inferq_worker.engines.rwkv7.network import Network


class RwkvEngine:
    def __init__(self, network: Network, slots: int, context_tokens: int, step_tokens: int) -> None:
        self.slots = slots
        self.context_tokens = context_tokens
        self.rewinds = False
        self._network = network
        self._step_tokens = step_tokens
        self._state = network.empty_state(slots)
        # Where in `_state` each slot is. Those being fed are moved to the front, where they form one tensor that can
        # be advanced in place. They stay there, so a step usually moves nothing.
        self._rows = list(range(slots))
        self._tokens: list[list[int]] = [[] for _ in range(slots)]
        # How many of a slot's tokens its state has read. 0 also stands for a state that a failure left half advanced.
        self._computed = [0] * slots

    @property
    def free_tokens(self) -> int:
        """A state is the same size however much it has read, so tokens never use memory up."""
        return self.slots * self.context_tokens

    @torch.inference_mode()
    def feed(self, feeds: Sequence[Feed]) -> Logits:
        for feed in feeds:
            if feed.position != self._computed[feed.slot]:
                self._recompute(feed.slot, feed.position)
        return self._advance(feeds)

    @torch.inference_mode()
    def share(self, source: int, target: int, length: int) -> int:
        if length != self._computed[source]:
            return 0
        for part in self._state:
            part[:, self._rows[target]] = part[:, self._rows[source]]
        self._tokens[target], self._computed[target] = self._tokens[source][:length], length
        return length

    def free(self, slot: int) -> None:
        self._tokens[slot], self._computed[slot] = [], 0

    def _recompute(self, slot: int, length: int) -> None:
        tokens = self._tokens[slot][:length]
        for start in range(0, length, self._step_tokens):
            self._advance([Feed(slot, start, tokens[start : start + self._step_tokens], 0)])

    def _advance(self, feeds: Sequence[Feed]) -> Logits:
        for feed in feeds:
            self._computed[feed.slot] = 0
        ordered = self._in_row_order(feeds)
        for row, feed in enumerate(ordered):
            self._move(feed.slot, row)
            if not feed.position:
                for part in self._state:
                    part[:, row] = 0
        ends = dict(zip((feed.slot for feed in ordered), accumulate(len(feed.tokens) for feed in ordered), strict=True))
        wanted = [n for feed in feeds for n in range(ends[feed.slot] - feed.logits, ends[feed.slot])]
        rows = self._network.forward([feed.tokens for feed in ordered], self._state, wanted)
        logits: Logits = rows.float().cpu().numpy()
        for feed in feeds:
            end = feed.position + len(feed.tokens)
            # Later tokens are kept, since a recomputation that fails midway needs them again.
            self._tokens[feed.slot][feed.position : end] = feed.tokens
            self._computed[feed.slot] = end
        return logits

    def _in_row_order(self, feeds: Sequence[Feed]) -> list[Feed]:
        """Single tokens first, in the rows that they already have where possible. Then the rest, longest first."""
        singles = {self._rows[feed.slot]: feed for feed in feeds if len(feed.tokens) == 1}
        moving = (feed for row, feed in singles.items() if row >= len(singles))
        longer = sorted((feed for feed in feeds if len(feed.tokens) > 1), key=lambda feed: -len(feed.tokens))
        return [singles.get(row) or next(moving) for row in range(len(singles))] + longer

    def _move(self, slot: int, row: int) -> None:
        """Swap places with the slot that has this row of the state."""
        if (old := self._rows[slot]) == row:
            return
        other = self._rows.index(row)
        computed, self._computed[other] = self._computed[other], 0
        for part in self._state:
            displaced = part[:, row].clone()
            part[:, row] = part[:, old]
            part[:, old] = displaced
        self._rows[slot], self._rows[other] = row, old
        self._computed[other] = computed
