"""What each of the engine's slots holds. A slot whose job has ended stays as a cached prefix until room is needed."""

from collections.abc import Callable, Hashable, Iterator

import numpy as np

from inferq_worker.text.decoding.logprobs import PromptScores
from inferq_worker.text.model import Engine

_TOKEN_BYTES = 8


def _packed(tokens: list[int]) -> bytes:
    return np.array(tokens, np.int64).tobytes()


class Slots:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.shares: bool = getattr(engine, "shares", True)
        self._empty = list(reversed(range(engine.slots)))
        # What a slot holds or, while its prompt is being read, is going to hold.
        self._tokens: dict[int, bytes] = {}
        self._scopes: dict[int, Hashable] = {}
        # For a slot whose prompt was scored. They cover all that it has computed.
        self.scores: dict[int, PromptScores] = {}
        # Slots with no job, least recently used first.
        self._cached: dict[int, None] = {}

    def matches(self, scope: Hashable, tokens: list[int], longer_than: Callable[[], int]) -> Iterator[tuple[int, int]]:
        """The scope's slots, in the order taken, with the length of their common prefix with `tokens`.

        `longer_than` is asked again after each, so that most slots are ruled out by one comparison.
        """
        if not self.shares:
            return
        wanted, floor = _packed(tokens), longer_than()
        start = wanted[: (floor + 1) * _TOKEN_BYTES]
        for slot, held in self._tokens.items():
            if floor < len(tokens) and held.startswith(start) and self._scopes[slot] == scope:
                length = min(len(held), len(wanted)) // _TOKEN_BYTES
                same = np.frombuffer(held, np.int64, length) == np.frombuffer(wanted, np.int64, length)
                yield slot, length if same.all() else int(same.argmin())
                floor = longer_than()
                start = wanted[: (floor + 1) * _TOKEN_BYTES]

    def take(self, scope: Hashable, tokens: list[int], keep: int | None, scores: PromptScores | None) -> int:
        if not self._empty:
            self.evict(keep)
        slot = self._empty.pop()
        self._scopes[slot] = scope
        self._tokens[slot] = _packed(tokens)
        if scores:
            self.scores[slot] = scores
        return slot

    def cache(self, slot: int, tokens: list[int]) -> None:
        """Give a slot up, keeping the tokens that it has computed."""
        if tokens and self.shares:
            self._tokens[slot] = _packed(tokens)
            self._cached[slot] = None
        else:
            self._free(slot)

    def length(self, slot: int) -> int:
        return len(self._tokens[slot]) // _TOKEN_BYTES

    def snapshot(self, slot: int, tokens: list[int]) -> None:
        """Cache a copy of a slot that holds exactly these tokens."""
        copy = self.take(self._scopes[slot], tokens, keep=None, scores=self.scores.get(slot))
        self.cache(copy, tokens[: self._engine.share(slot, copy, len(tokens))])

    def touch(self, slot: int) -> None:
        if slot in self._cached:
            self._cached[slot] = self._cached.pop(slot)

    def evict(self, keep: int | None = None) -> bool:
        """Drop the least recently used cached prefix, other than `keep`. False if there is none."""
        slot = next((slot for slot in self._cached if slot != keep), None)
        if slot is None:
            return False
        del self._cached[slot]
        self._free(slot)
        return True

    def _free(self, slot: int) -> None:
        self._engine.free(slot)
        del self._tokens[slot]
        self.scores.pop(slot, None)
        self._empty.append(slot)
