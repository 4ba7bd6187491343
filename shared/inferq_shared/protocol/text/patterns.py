"""A schema's patterns. llguidance takes those that a finite automaton can match, and the rest need backtracking."""

import math
import re
from functools import lru_cache

import regex

from inferq_shared.limits import MAX_UNROLLED_REPEATS
from inferq_shared.protocol.text.lark import json_lark, verdict_on

_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]|\(\?<?[=!]|.", re.DOTALL)
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_WORD_BOUNDARIES = (r"\b", r"\B")


def string_lark(keyword: str, value: str) -> str:
    return json_lark({"type": "string", keyword: value})


def is_regular(pattern: str) -> bool:
    return not verdict_on(string_lark("pattern", pattern)).problem


@lru_cache(64)
def backtracking(pattern: str) -> regex.Pattern[str] | None:
    """None if it is not a valid pattern, or would take too much memory."""
    if repeats_in(pattern) > MAX_UNROLLED_REPEATS:
        return None
    try:
        return regex.compile(pattern, cache_pattern=False)
    except Exception:
        # Beside its own error, the parser raises RecursionError, ValueError and others.
        return None


def widened(pattern: str) -> str:
    """A regular pattern that matches all that this one does: without its assertions, or else any text.

    One that is not valid is returned as it is, for llguidance to refuse.
    """
    if is_regular(pattern) or not backtracking(pattern):
        return pattern
    kept, open_groups = [], 0
    for token in _TOKEN.findall(pattern):
        if open_groups or token in _LOOKAROUNDS:
            open_groups += token.startswith("(") - (token == ")")
        elif token not in _WORD_BOUNDARIES:
            kept.append(token)
    return wider if is_regular(wider := "".join(kept)) else ""


def repeats_in(text: str) -> int:
    """An overestimate of the longest run that the counted repetitions of a pattern, or of a grammar, ask for."""
    counts = [int(count) for count in re.findall(r'(?:\{\s*|"minLength": )([0-9]{1,9})', text)]
    nested = math.prod(max(1, int(count)) for count in re.findall(r"[)}?*+]\{\s*([0-9]{1,9})", text))
    return max(counts, default=1) * nested
