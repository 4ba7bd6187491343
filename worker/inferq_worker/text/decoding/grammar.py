"""Holds an answer to a request's constraints, with llguidance."""

import re
import threading
from collections.abc import Collection, Mapping

import numpy as np
from cachetools import LRUCache
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import DEFAULT_OWNER
from inferq_shared.protocol.text.patterns import repeats_in
from inferq_worker.text.markers import Markers

# llguidance finds all of a forced run in one call, on the engine's thread. Past this length, it is told not to look.
_MAX_FORCED_CHARS = 4096
_NO_FORCING = '%llguidance {"no_forcing": true}\n'


class Grammar:
    """One answer's progress through a grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    @property
    def finished(self) -> bool:
        return self._matcher.is_stopped()

    @property
    def failed(self) -> bool:
        return self._matcher.is_error()

    def forbidden(self, size: int) -> NDArray[np.bool_]:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return ~np.unpackbits(mask, count=size, bitorder="little").view(np.bool_)

    def forced(self) -> list[int]:
        """The tokens that must come next. They need no logits."""
        return self._matcher.compute_ff_tokens()

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self.failed:
            # llguidance's own message quotes the grammar and the parser's state.
            message = "The constraint cannot be met: no answer fits it, or it is too complex to follow."
            raise InferqError(message, "invalid_schema")


class Grammars:
    """Compiles grammars for one vocabulary, and keeps the recent ones."""

    def __init__(self, markers: Markers, end_tokens: Collection[int], format_tokens: Mapping[str, int]) -> None:
        """`format_tokens`: the markers that a grammar may name by their ids. They are not text to it."""
        self._markers = markers
        self._end_tokens = sorted(end_tokens)
        self._format_tokens = format_tokens
        self._tokenizer: LLTokenizer | None = None
        self._compiled: LRUCache[tuple[str, str], LLMatcher] = LRUCache(64)
        self._compiling = threading.Lock()

    def start(self, lark: str, owner: str = DEFAULT_OWNER) -> Grammar:
        with self._compiling:
            if (owner, lark) not in self._compiled:
                if not self._tokenizer:
                    tokens = _Tokens(self._markers, self._end_tokens, self._format_tokens.values())
                    self._tokenizer = LLTokenizer(TokenizerWrapper(tokens), eos_token=self._end_tokens)
                text = _NO_FORCING + lark if _may_force_long_runs(lark) else lark
                limits = LLParserLimits(verbose_errors=False)
                self._compiled[owner, lark] = LLMatcher(self._tokenizer, text, log_level=0, limits=limits)
            return Grammar(self._compiled[owner, lark].deep_copy())


def _may_force_long_runs(lark: str) -> bool:
    """An overestimate, by the longest literal and the counts of repetitions. A false alarm costs only speed."""
    longest_literal = max(map(len, re.findall(r'"(?:[^"\\]|\\.)*+"', lark)), default=0)
    return max(repeats_in(lark), longest_literal) > _MAX_FORCED_CHARS


class _Tokens:
    """A Vocabulary as llguidance wants it."""

    bos_token_id = None

    def __init__(self, markers: Markers, end_tokens: list[int], format_tokens: Collection[int]) -> None:
        self._markers = markers
        pieces = markers.vocabulary.pieces
        self.eos_token_id = end_tokens[0]
        self.tokens = [piece or b"<unused>" for piece in pieces]
        silent = (token for token, piece in enumerate(pieces) if not piece)
        self.special_token_ids = sorted({*markers.vocabulary.controls, *end_tokens, *format_tokens, *silent})

    def __call__(self, text: bytes) -> list[int]:
        return self._markers.encode_text(text.decode())
