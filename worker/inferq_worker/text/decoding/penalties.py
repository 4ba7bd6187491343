"""Changes to the logits that depend on the request and on the tokens so far."""

from array import array
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from inferq_shared.protocol.text.requests import TextRequest
from inferq_worker.text.model import Logits


class Penalties:
    """Presence and frequency count the answer, as OpenAI's do. The other two count the prompt too, as transformers'."""

    def __init__(self, request: TextRequest, prompt_tokens: int, end_tokens: Collection[int] = ()) -> None:
        self._request = request
        self._prompt_tokens = prompt_tokens
        self._end_tokens = np.array(list(end_tokens), np.int64)
        self._tokens = array("q")
        self._seen: set[int] = set()
        self._places: dict[int, int] = {}
        self._counts = np.zeros(0, np.float32)
        self._biased = np.array(list(request.logit_bias), np.int64)
        self._biases = np.array(list(request.logit_bias.values()), np.float32)
        # A ban is lifted if it leaves nothing, which only the whole row shows.
        raises = min(request.presence_penalty, request.frequency_penalty) < 0 or (self._biases > 0).any()
        bans = request.no_repeat_ngram_size or request.min_tokens
        self.only_lowers = not raises and request.repetition_penalty >= 1 and not bans

    @staticmethod
    def wanted(request: TextRequest) -> bool:
        additive = request.logit_bias or request.presence_penalty or request.frequency_penalty
        return bool(additive or request.repetition_penalty != 1 or request.no_repeat_ngram_size or request.min_tokens)

    def apply(self, logits: Logits, tokens: list[int]) -> None:
        """In place. Forbidden tokens are already at minus infinity."""
        request = self._request
        self._read(tokens, len(logits))
        # A tokenizer may have more tokens than the model has rows of logits.
        in_range = self._biased < len(logits)
        logits[self._biased[in_range]] += self._biases[in_range]
        if request.repetition_penalty != 1:
            seen = np.fromiter(self._seen, np.int64)
            scores = logits[seen]
            logits[seen] = np.where(
                scores < 0, scores * request.repetition_penalty, scores / request.repetition_penalty
            )
        logits[list(self._places)] -= request.presence_penalty + request.frequency_penalty * self._counts
        if len(tokens) - self._prompt_tokens < request.min_tokens:
            _ban(logits, self._end_tokens)
        if size := request.no_repeat_ngram_size:
            _ban(logits, _followers(np.frombuffer(self._tokens, np.int64), size - 1))

    def _read(self, tokens: list[int], rows: int) -> None:
        start = len(self._tokens)
        self._tokens.extend(tokens[start:])
        self._seen.update(token for token in set(tokens[start:]) if 0 <= token < rows)
        for token in tokens[max(start, self._prompt_tokens) :]:
            self._counts *= self._request.penalty_decay
            if self._places.setdefault(token, len(self._places)) == len(self._counts):
                self._counts = np.append(self._counts, np.float32(0))
            self._counts[self._places[token]] += 1


def _ban(logits: Logits, tokens: NDArray[np.int64]) -> None:
    banned = tokens[(tokens >= 0) & (tokens < len(logits))]
    scores, logits[banned] = logits[banned], -np.inf
    # A grammar may leave nothing else, and then it prevails.
    if logits.max() == -np.inf:
        logits[banned] = scores


def _followers(tokens: NDArray[np.int64], length: int) -> NDArray[np.int64]:
    """What came after each earlier occurrence of the last `length` tokens. An index would take a kilobyte a token."""
    places = np.arange(length, len(tokens))
    for back in range(1, length + 1):
        if len(places):
            places = places[tokens[places - back] == tokens[-back]]
    return tokens[places]
