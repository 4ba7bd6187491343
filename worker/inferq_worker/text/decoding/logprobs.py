"""Log probabilities of the model's own distribution, before penalties, constraints and temperature."""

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

    def _entry(self, token: int, scores: Logits) -> Json:
        piece = self._pieces[token] if token < len(self._pieces) else b""
        logprob = max(float(scores[token]), _IMPOSSIBLE)
        return {"token": piece.decode(errors="replace"), "logprob": logprob, "bytes": list(piece)}
