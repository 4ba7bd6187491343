"""Changes to the logits that depend on the request and on the tokens so far."""

from collections import defaultdict

import numpy as np

from inferq_shared.requests import TextRequest
from inferq_worker.engines.base import Logits


class Penalties:
    """Presence and frequency count the answer, as OpenAI's do. The other two count the prompt too, as transformers'."""

    def __init__(self, request: TextRequest, prompt_tokens: int) -> None:
        self._request = request
        self._prompt_tokens = prompt_tokens
        self._read = 0
        self._seen: set[int] = set()
        self._places: dict[int, int] = {}
        self._counts = np.zeros(0, np.float32)
        self._followers: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)
        self._biased = np.array(list(request.logit_bias), np.int64)
        self._biases = np.array(list(request.logit_bias.values()), np.float32)

    @staticmethod
    def wanted(request: TextRequest) -> bool:
        additive = request.logit_bias or request.presence_penalty or request.frequency_penalty
        return bool(additive or request.repetition_penalty != 1 or request.no_repeat_ngram_size)

    def apply(self, logits: Logits, tokens: list[int]) -> None:
        """In place. Forbidden tokens are already at minus infinity."""
        request = self._request
        while self._read < len(tokens):
            self._note(tokens, self._read)
            self._read += 1
        logits[self._biased] += self._biases
        if request.repetition_penalty != 1:
            seen = np.fromiter(self._seen, np.int64)
            scores = logits[seen]
            logits[seen] = np.where(
                scores < 0, scores * request.repetition_penalty, scores / request.repetition_penalty
            )
        logits[list(self._places)] -= request.presence_penalty + request.frequency_penalty * self._counts
        if size := request.no_repeat_ngram_size:
            banned = list(self._followers.get(tuple(tokens[len(tokens) - size + 1 :]), ()))
            scores, logits[banned] = logits[banned], -np.inf
            # A grammar may leave nothing else, and then it prevails.
            if logits.max() == -np.inf:
                logits[banned] = scores

    def _note(self, tokens: list[int], index: int) -> None:
        if (token := tokens[index]) < 0:
            return
        self._seen.add(token)
        if 0 < (size := self._request.no_repeat_ngram_size) <= index + 1:
            self._followers[tuple(tokens[index + 1 - size : index])].add(token)
        if index >= self._prompt_tokens:
            self._counts *= self._request.penalty_decay
            if self._places.setdefault(token, len(self._places)) == len(self._counts):
                self._counts = np.append(self._counts, np.float32(0))
            self._counts[self._places[token]] += 1
