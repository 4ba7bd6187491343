"""Holds an answer to a request's constraints, with llguidance."""

import math
import re
import threading
from collections.abc import Iterable
from functools import cached_property
from typing import Literal

import numpy as np
from cachetools import LRUCache
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import DEFAULT_OWNER
from inferq_shared.protocol.text.constraints import argument_rules, content_rule, literal
from inferq_shared.protocol.text.requests import ChatRequest, TextRequest
from inferq_worker.text.model import Vocabulary
from inferq_worker.text.output.reasoning import CLOSE, OPEN
from inferq_worker.text.output.tool_formats import TOOL_MARKERS, ToolFormat

Thinking = Literal["no", "maybe", "opened"]
_ANY_TEXT = "/(?s:.*)/"
_THOUGHT = f"{_ANY_TEXT} {literal(CLOSE)}"
# llguidance finds all of a forced run in one call, on the engine's thread. Past this length, it is told not to look.
_MAX_FORCED_CHARS = 4096
_NO_FORCING = '%llguidance {"no_forcing": true}\n'


def to_lark(request: TextRequest, tool_format: ToolFormat, thinking: Thinking, padded: bool) -> str | None:
    """The grammar of the whole answer, reasoning included. `padded`: the answer starts with a space to drop."""
    content, arguments = content_rule(request), argument_rules(request)
    if not content and not arguments:
        return None
    rules = {"content": content.lark} if content else {}
    answer = "content"
    if arguments:
        assert isinstance(request, ChatRequest)
        rules |= _call_rules(request, tool_format, {name: rule.lark for name, rule in arguments.items()})
        answer = "calls" if request.must_call else "(calls | content)" if content else "(prose_then_calls | PROSE)"
    start = ('" "? ' if arguments else '" " ') if padded and thinking != "opened" else ""
    if thinking != "no":
        rules["thought[lazy]"] = _THOUGHT
        thought = r"thought /\n{1,2}/?"
        start += f"{thought} " if thinking == "opened" else f"({literal(OPEN)} {thought})? "
    return "\n".join(f"{name}: {rule}" for name, rule in {"start": start + answer, **rules}.items())


def reasoning_lark(thinking: Thinking) -> str:
    """The grammar of the reasoning alone."""
    return f"start: {'' if thinking == 'opened' else literal(OPEN)} thought\nthought[lazy]: {_THOUGHT}"


def _call_rules(request: ChatRequest, form: ToolFormat, arguments: dict[str, str]) -> dict[str, str]:
    heads = (literal(form.head.replace("NAME", name)) for name in arguments)
    several = request.parallel_tool_calls and isinstance(request.tool_choice, str)
    more = f" ({literal(form.between)} call)*" if several else ""
    opener = literal(form.opener)
    rules = {
        "calls": f"{literal(form.first)} listed_calls",
        "listed_calls": f"call{more} {literal(form.last)}",
        "call": f"({' | '.join(f'{head} arguments_{n}' for n, head in enumerate(heads))}) {literal(form.tail)}",
        **{f"arguments_{n}": rule for n, rule in enumerate(arguments.values())},
    }
    if form.bare:
        return rules | {"prose_then_calls": f"{opener}? calls", "PROSE": r"/\s*[^\s{<](?s:.*)/"}
    return rules | {
        "prose_then_calls": f"prose_and_opener {literal(form.first.removeprefix(form.opener))} listed_calls",
        "prose_and_opener[lazy]": f"{_ANY_TEXT} {opener}",
        "PROSE": _ANY_TEXT,
    }


class Grammar:
    """One answer's progress through a grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    @property
    def finished(self) -> bool:
        return self._matcher.is_stopped()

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
        if self._matcher.is_error():
            raise InferqError(f"The constraint cannot be met: {self._matcher.get_error()[:400]}", "invalid_schema")


class Grammars:
    """Compiles grammars for one vocabulary, and keeps the recent ones."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._tokenizer: LLTokenizer | None = None
        self._compiled: LRUCache[tuple[str, str], LLMatcher] = LRUCache(64)
        self._compiling = threading.Lock()

    @cached_property
    def _tokens(self) -> "_Tokens":
        return _Tokens(self._vocabulary)

    def encode(self, text: str) -> list[int]:
        """As a part of an answer."""
        return self._tokens(text.encode())

    def start(self, lark: str, owner: str = DEFAULT_OWNER) -> Grammar:
        with self._compiling:
            if (owner, lark) not in self._compiled:
                ends = sorted(self._vocabulary.end_tokens)
                self._tokenizer = self._tokenizer or LLTokenizer(TokenizerWrapper(self._tokens), eos_token=ends)
                text = _NO_FORCING + lark if _may_force_long_runs(lark) else lark
                limits = LLParserLimits(verbose_errors=False)
                self._compiled[owner, lark] = LLMatcher(self._tokenizer, text, log_level=0, limits=limits)
            return Grammar(self._compiled[owner, lark].deep_copy())


def _may_force_long_runs(lark: str) -> bool:
    """An overestimate, by the longest literal and the counts of repetitions. A false alarm costs only speed."""
    counts = [int(count) for count in re.findall(r'(?:\{\s*|"minLength": )([0-9]{1,9})', lark)]
    nested = math.prod(max(1, int(count)) for count in re.findall(r"[)}?*+]\{\s*([0-9]{1,9})", lark))
    longest_literal = max(map(len, re.findall(r'"(?:[^"\\]|\\.)*+"', lark)), default=0)
    return max(max(counts, default=1) * nested, longest_literal) > _MAX_FORCED_CHARS


def marker_tokens(vocabulary: Vocabulary, markers: Iterable[str]) -> dict[str, int]:
    """The control tokens that spell any of these markers."""
    spelled = {vocabulary.pieces[token]: token for token in vocabulary.controls - vocabulary.end_tokens}
    return {marker: spelled[marker.encode()] for marker in markers if marker.encode() in spelled}


class _Tokens:
    """A Vocabulary as llguidance wants it."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._markers = marker_tokens(vocabulary, (OPEN, CLOSE, *TOOL_MARKERS))
        self._split = re.compile(f"({'|'.join(map(re.escape, self._markers)) or '(?!)'})").split
        # Text in the middle of an answer must not get the space that SentencePiece gives a first word.
        self._lead = "\x02" if vocabulary.pads_first_word else ""
        self._lead_tokens = len(vocabulary.encode(self._lead, controls=False))
        self.eos_token_id = min(vocabulary.end_tokens)
        self.tokens = [piece or b"<unused>" for piece in vocabulary.pieces]
        silent = {token for token, piece in enumerate(vocabulary.pieces) if not piece}
        self.special_token_ids = sorted(
            (vocabulary.controls | vocabulary.end_tokens | silent) - set(self._markers.values())
        )

    def __call__(self, text: bytes) -> list[int]:
        tokens = []
        for n, part in enumerate(self._split(text.decode())):
            encoded = [self._markers[part]] if n % 2 else self._vocabulary.encode(self._lead + part, controls=False)
            tokens += encoded if n % 2 else encoded[self._lead_tokens :]
        return tokens
