"""A transformers tokenizer as a Vocabulary."""

from collections.abc import Collection
from typing import Any

import llguidance.hf
from tokenizers import Tokenizer


class HfVocabulary:
    def __init__(self, tokenizer: Any, end_tokens: Collection[int]) -> None:
        # Private copies, one for each mode: the wrapper changes its backend's settings as it goes, so threads
        # cannot share it.
        self._encoders = {controls: _copy(tokenizer.backend_tokenizer, controls) for controls in (False, True)}
        controls = {id_: token.content for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
        # The tokenizer's own decoding cannot give the bytes of half a character.
        table = llguidance.hf.from_tokenizer(tokenizer, slices=[])
        self._pieces = [b"" if id_ in controls else table.decode_bytes([id_]) for id_ in range(table.vocab_size)]
        bos = tokenizer.bos_token_id
        self._start = [bos] if tokenizer.encode("a")[0] == bos else []
        self.size: int = table.vocab_size
        self.end_tokens = end_tokens
        self.control_texts: Collection[str] = list(controls.values())
        self.longest_token_bytes = max(map(len, [*self._pieces, *self.control_texts]))

    def encode(self, text: str, *, controls: bool) -> list[int]:
        # Unlike `encode`, this releases the GIL.
        return list(self._encoders[controls].encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def with_start(self, tokens: list[int]) -> list[int]:
        return tokens if tokens[:1] == self._start else self._start + tokens

    def piece(self, token: int, *, first: bool) -> bytes:
        # A model may have more rows of logits than its tokenizer has tokens.
        piece = self._pieces[token] if token < self.size else b""
        # SentencePiece spells a text's first word with a space that is not part of the text.
        if first and piece.startswith(b" ") and self._encoders[True].decode([token]).encode() == piece[1:]:
            return piece[1:]
        return piece


def _copy(backend: Tokenizer, controls: bool) -> Tokenizer:
    copy = Tokenizer.from_str(backend.to_str())
    copy.no_padding()
    copy.no_truncation()
    copy.encode_special_tokens = not controls
    return copy
