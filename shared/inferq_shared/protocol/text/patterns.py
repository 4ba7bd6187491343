"""A schema's patterns. llguidance takes those that a finite automaton can match, and the rest need backtracking."""

import math
import re
from functools import lru_cache
from typing import Any

import regex

from inferq_shared.limits import MAX_UNROLLED_REPEATS
from inferq_shared.protocol.text.lark import json_lark, verdict_on

_DAY = "(0[1-9]|1[0-9]|2[0-8])"
_LEAP_YEAR = "([1-9][0-9](0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)"
_DATE = f"([1-9][0-9]{{3}}-((0[1-9]|1[0-2])-{_DAY}|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|{_LEAP_YEAR}-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_LABEL = "[A-Za-z0-9]+(-+[A-Za-z0-9]+)*"
# For the places where llguidance's own formats cannot be used.
FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "email": rf"[A-Za-z0-9_+'-]+(\.[A-Za-z0-9_+'-]+)*@{_LABEL}(\.{_LABEL})+",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}

_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]|\(\?<?[=!]|.", re.DOTALL)
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_WORD_BOUNDARIES = (r"\b", r"\B")


def string_lark(keyword: str, value: str) -> str:
    return json_lark({"type": "string", keyword: value})


def is_regular(pattern: str) -> bool:
    return not verdict_on(string_lark("pattern", pattern)).problem


def is_known_format(name: Any) -> bool:
    return isinstance(name, str) and verdict_on(string_lark("format", name)).exact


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
