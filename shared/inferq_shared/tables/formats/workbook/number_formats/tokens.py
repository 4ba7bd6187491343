"""Splits a format code into sections and tokens."""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

_TOKEN = re.compile(
    r'"[^"]*"?|[\\_*].|\[[^\]]*\]|General|AM/PM|A/P|e[+-]|y+|m+|d+|h+|s+|e+|g+|b[12]|b+|a{3,}|.',
    re.IGNORECASE | re.DOTALL,
)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)\s*([+-]?[0-9]*\.?[0-9]+(?:e[+-]?[0-9]+)?)\s*\]", re.IGNORECASE)
_ELAPSED = re.compile(r"\[(h+|m+|s+)\]", re.IGNORECASE)
_COMPARISONS: dict[str, Callable[[float, float], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "<>": operator.ne,
}


class Token(NamedTuple):
    # In lower case. Empty for literal text, and "_" for padding.
    code: str
    # What it shows where it has no special meaning.
    text: str


class Condition(NamedTuple):
    comparison: str
    bound: float

    def holds(self, number: float) -> bool:
        return _COMPARISONS[self.comparison](number, self.bound)

    @property
    def only_negative(self) -> bool:
        return self.comparison in ("<", "<=", "=") and self.bound <= 0 and not self.holds(0)


@dataclass
class Section:
    tokens: list[Token] = field(default_factory=list)
    condition: Condition | None = None

    def has(self, code: str) -> bool:
        return any(token.code == code for token in self.tokens)


def split(code: str) -> list[Section]:
    sections = [Section()]
    for text in _TOKEN.findall(code):
        if text == ";":
            sections.append(Section())
        elif condition := _CONDITION.fullmatch(text):
            sections[-1].condition = Condition(condition[1], float(condition[2]))
        elif token := _token(text):
            sections[-1].tokens.append(token)
    return sections


def _token(text: str) -> Token | None:
    match text[0]:
        case '"':
            return Token("", text.strip('"'))
        case "\\":
            return Token("", text[1:])
        case "_":
            return Token("_", " ")
        case "*":
            # It repeats a character to fill the column's width.
            return None
        case "[" if not _ELAPSED.fullmatch(text):
            # [$€-407] is a currency and a locale. Other brackets give a colour or a kind of numeral.
            return Token("", text[2:-1].partition("-")[0]) if text.startswith("[$") else None
    return Token(text.lower(), text)
