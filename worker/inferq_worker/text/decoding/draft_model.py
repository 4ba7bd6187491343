"""Speculative decoding with a small model. Memory traffic limits a job that runs alone, so more rows cost little."""

from contextlib import suppress

from inferq_shared.errors import InferqError
from inferq_worker.text.decoding.scheduled import Scheduled
from inferq_worker.text.model import Engine, Feed, Logits

# A further guess is right less than a third of the time, and costs a step of the small model.
_GUESSES = 3


class DraftModel:
    def __init__(self, engine: Engine, vocabulary_size: int, step_tokens: int) -> None:
        self._engine = engine
        self._vocabulary_size = vocabulary_size
        self._step_tokens = step_tokens
        # What its one slot holds.
        self._held: list[int] = []
        self._owner = ""

    def draft(self, sequence: Scheduled, limit: int) -> list[int]:
        """Nothing, until it has read the prompt, a chunk at each step."""
        tokens, count = sequence.tokens, min(limit, _GUESSES)
        if count < 1 or len(tokens) + count > self._engine.context_tokens:
            return []
        held = self._held if sequence.owner == self._owner else []
        longest = min(len(held), len(tokens) - 1)
        known = next((n for n in range(longest) if held[n] != tokens[n]), longest)
        unread = tokens[known : known + self._step_tokens]
        if not all(0 <= token < self._vocabulary_size for token in unread):
            return []
        self._held, self._owner = tokens[:known], sequence.owner
        if known + len(unread) < len(tokens):
            self._feed(unread, logits=0)
            return []
        pick, guesses = sequence.predictor(), list[int]()
        # Its logits may not be finite, which is no fault of the job's.
        with suppress(InferqError):
            while len(guesses) < count:
                guesses.append(pick(self._feed(guesses[-1:] or unread, logits=1)[0, : self._vocabulary_size]))
        return guesses

    def _feed(self, tokens: list[int], logits: int) -> Logits:
        rows = self._engine.feed([Feed(0, len(self._held), tokens, logits)])
        self._held += tokens
        return rows
