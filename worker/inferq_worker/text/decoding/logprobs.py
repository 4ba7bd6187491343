"""Log probabilities of the model's own distribution, before penalties, constraints and temperature."""

from functools import lru_cache

import numpy as np

from inferq_shared.protocol.jobs import Json
from inferq_worker.text.model import Logits, Vocabulary

# OpenAI's stand-in for minus infinity, which JSON lacks.
_IMPOSSIBLE = -9999.0


class Logprobs:
    def __init__(self, vocabulary: Vocabulary, alternatives: int, chat: bool) -> None:
        self._pieces = vocabulary.pieces
        self._alternatives = alternatives
        self._chat = chat
        self._offset = 0

    def of(self, token: int, logits: Logits) -> Json:
        """The `logprobs` object for one token. Its lists are joined across tokens."""
        shifted = logits - logits.max()
        scores = shifted - np.log(np.exp(shifted).sum())
        likeliest = np.argpartition(-scores, self._alternatives)[: self._alternatives].tolist()
        chosen, *others = (self._entry(t, scores) for t in [token, *sorted(likeliest, key=lambda t: -scores[t])])
        if self._chat:
            return {"content": [{**chosen, "top_logprobs": others}]}
        offset, self._offset = self._offset, self._offset + len(chosen["token"])
        return {
            "tokens": [chosen["token"]],
            "token_logprobs": [chosen["logprob"]],
            "top_logprobs": [{entry["token"]: entry["logprob"] for entry in [*others, chosen]}],
            "text_offset": [offset],
        }

    def skip(self, tokens: list[int]) -> None:
        self._offset += sum(len(self._spelling(token)[0]) for token in tokens)

    def _entry(self, token: int, scores: Logits) -> Json:
        text, data = self._spelling(token)
        return {"token": text, "logprob": max(float(scores[token]), _IMPOSSIBLE), "bytes": data}

    def _spelling(self, token: int) -> tuple[str, list[int]]:
        return _spell(self._pieces[token] if token < len(self._pieces) else b"")


@lru_cache(2**16)
def _spell(piece: bytes) -> tuple[str, list[int]]:
    """Entries share these, which would otherwise take more than half of their memory."""
    return piece.decode(errors="replace"), list(piece)
