"""A transformers tokenizer as a Vocabulary."""

from collections.abc import Collection, Mapping
from typing import Any

import llguidance.hf
from tokenizers import Tokenizer
from transformers.utils.chat_parsing import parse_response

from inferq_worker.engines.base import Vocabulary


class HfVocabulary(Vocabulary):
    def __init__(self, tokenizer: Any, end_tokens: Collection[int]) -> None:
        # Private copies, one for each mode: the wrapper changes its backend's settings as it goes, so threads
        # cannot share it.
        self._encoders = {controls: _copy(tokenizer.backend_tokenizer, controls) for controls in (False, True)}
        # The tokenizer's own decoding cannot give the bytes of half a character.
        table = llguidance.hf.from_tokenizer(tokenizer, slices=[])
        pieces = [table.decode_bytes([token]) for token in range(table.vocab_size)]
        bos = tokenizer.bos_token_id
        added = tokenizer.added_tokens_decoder
        super().__init__(
            pieces,
            controls=[token for token in added if added[token].special],
            # A configuration may keep its architecture's default, which another tokenizer does not have.
            end_tokens=[token for token in end_tokens if 0 <= token < len(pieces)],
            start_token=bos if tokenizer.encode("a")[0] == bos else None,
            pads_first_word=pieces[self.encode("a", controls=False)[0]].startswith(b" "),
            added=[token for token in added if not added[token].special],
        )

    def encode(self, text: str, *, controls: bool) -> list[int]:
        # Unlike `encode`, this releases the GIL.
        return list(self._encoders[controls].encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def parse_response(self, text: str, response_template: Mapping[str, Any], tools: list[Any]) -> Mapping[str, Any]:
        try:
            return parse_response(text, dict(response_template), prefix="", tools=tools)
        except (ValueError, KeyError, RecursionError):
            return {}


def _copy(backend: Tokenizer, controls: bool) -> Tokenizer:
    copy = Tokenizer.from_str(backend.to_str())
    copy.no_padding()
    copy.no_truncation()
    copy.encode_special_tokens = not controls
    return copy
