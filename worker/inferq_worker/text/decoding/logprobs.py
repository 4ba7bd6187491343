"""Log probabilities of the model's own distribution, before penalties, constraints and temperature."""

import math
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from inferq_shared.protocol.jobs import Json
from inferq_shared.protocol.text.results import top_logprobs
from inferq_worker.text.decoding.sampler import likeliest
from inferq_worker.text.model import Logits, Vocabulary
from inferq_worker.text.shortlist import Shortlist

# OpenAI's stand-in for minus infinity, which JSON lacks.
_IMPOSSIBLE = -9999.0


class Logprobs:
    def __init__(self, vocabulary: Vocabulary, alternatives: int, chat: bool, offset: int = 0) -> None:
        self._vocabulary = vocabulary
        self._alternatives = alternatives
        self._chat = chat
        self._offset = offset

    def of(self, token: int, logits: Logits) -> Json:
        """The `logprobs` object for one token. Its lists are joined across tokens."""
        shifted = logits - logits.max()
        scores = shifted - np.log(np.exp(shifted).sum())
        chosen, *others = (self._entry(t, scores) for t in [token, *_top(scores, self._alternatives).tolist()])
        if self._chat:
            return {"content": [{**chosen, "top_logprobs": others}]}
        offset, self._offset = self._offset, self._offset + len(chosen["token"])
        return {
            "tokens": [chosen["token"]],
            "token_logprobs": [chosen["logprob"]],
            "top_logprobs": [top_logprobs((entry["token"], entry["logprob"]) for entry in [*others, chosen])],
            "text_offset": [offset],
        }

    def skip(self, tokens: list[int]) -> None:
        self._offset += sum(len(spelling(self._vocabulary, token)[0]) for token in tokens)

    def _entry(self, token: int, scores: Logits) -> Json:
        text, data = spelling(self._vocabulary, token)
        return {"token": text, "logprob": max(float(scores[token]), _IMPOSSIBLE), "bytes": data}


class PromptScores:
    """What is kept of the logits after each of a prompt's tokens but the last. Row n is about token n + 1."""

    def __init__(self, prompt: list[int], alternatives: int) -> None:
        self._prompt = prompt
        self._alternatives = alternatives
        # In each row: the likeliest tokens in order, and then the prompt's own.
        self._tokens = np.zeros((len(prompt) - 1, alternatives + 1), np.int32)
        self._logprobs = np.zeros(self._tokens.shape, np.float32)
        self._ranks = np.zeros(len(self._tokens), np.int32)
        # The row that the next logits are for.
        self.position = 0

    def shared_with(self, other: "PromptScores | None", common_tokens: int) -> int:
        """How many of another's rows hold for this prompt, given a slot of the other's with this common prefix."""
        if not other or other._alternatives < self._alternatives:
            return 0
        return common_tokens - (other._prompt[common_tokens] != self._prompt[common_tokens])

    def start_at(self, position: int, source: "PromptScores | None") -> None:
        """The rows before it come from the source."""
        self.position = position
        if source and position:
            columns = [*range(self._alternatives), -1]
            self._tokens[:position] = source._tokens[:position, columns]
            self._logprobs[:position] = source._logprobs[:position, columns]
            self._ranks[:position] = source._ranks[:position]

    def add(self, row: Logits | Shortlist) -> None:
        """A shortlist must have its blocks' weights at a temperature of 1."""
        token = self._prompt[self.position + 1]
        listed = row if isinstance(row, Shortlist) and token in row.tokens else None
        logits = listed.logits if listed else row.whole() if isinstance(row, Shortlist) else row
        top = logits[likeliest(logits)]
        weights = np.exp(logits - top) if not listed or listed.block_weights is None else listed.block_weights
        place = int(listed.tokens.searchsorted(token)) if listed else token
        # A tokenizer may have more tokens than the model has rows of logits.
        own = logits[place] if place < len(logits) else -np.inf
        places = _top(logits, self._alternatives)
        self._tokens[self.position] = [*(listed.tokens[places] if listed else places), token]
        self._logprobs[self.position] = np.append(logits[places], own) - top - math.log(weights.sum())
        self._ranks[self.position] = 1 + np.count_nonzero(logits > own)
        self.position += 1

    def rows(self, alternatives: int) -> Iterable[list[tuple[int, float, int]]]:
        """For each row, the likeliest tokens and then the prompt's own, each with its log probability and its rank."""
        columns = [*range(alternatives), -1]
        tokens, logprobs = self._tokens[:, columns], np.maximum(self._logprobs[:, columns], _IMPOSSIBLE)
        for ids, values, rank in zip(tokens.tolist(), logprobs.tolist(), self._ranks.tolist(), strict=True):
            yield list(zip(ids, values, [*range(1, alternatives + 1), rank], strict=True))


def spelling(vocabulary: Vocabulary, token: int) -> tuple[str, list[int]]:
    return _spell(vocabulary.pieces[token] if token < len(vocabulary.pieces) else b"")


def _top(scores: Logits, count: int) -> NDArray[np.intp]:
    """The places of the highest, in order."""
    if count <= 1:
        return np.array([scores.argmax()] if count else [], np.intp)
    places = np.argpartition(-scores, count)[:count]
    return places[np.argsort(-scores[places], kind="stable")]


@lru_cache(2**16)
def _spell(piece: bytes) -> tuple[str, list[int]]:
    """Entries share these, which would otherwise take more than half of their memory."""
    return piece.decode(errors="replace"), list(piece)
