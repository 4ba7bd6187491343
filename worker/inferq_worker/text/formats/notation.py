"""A format's pieces are text as the chat template writes it, with placeholders for what varies."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from typing import TypeVar

import regex

T = TypeVar("T")

# A function's name; an argument's name; the word for an argument's type; a call's id; a call's number.
NAME, KEY, TYPE, ID, INDEX = "⟨name⟩", "⟨key⟩", "⟨type⟩", "⟨id⟩", "⟨index⟩"
PLACEHOLDER = re.compile(r"(⟨\w+⟩)")
KEY_PATTERN = r"""[^\s/<>"'})\],][^\n<>"]{0,127}?"""
_PATTERNS = {
    NAME: r"(?P<name>[\w.:-]{1,128})",
    KEY: rf"(?P<key>{KEY_PATTERN})",
    TYPE: r"(?P<type>\w{1,16})",
    ID: r"[\w-]{1,64}",
    INDEX: r"[0-9]{1,9}",
}
TAG = re.compile(r"</?[^<>\s][^<>\n]*>|\[/?[A-Z][A-Z_ ]+\]|◁/?\w+▷")
_ATOM = re.compile(rf"{TAG.pattern}|⟨\w+⟩|\w+|.", re.DOTALL)
_WORD_OR_SIGN = re.compile(r"⟨\w+⟩|\w+|\S")


def atoms(text: str) -> list[str]:
    """Tags, placeholders, words and single characters. Two texts are compared by these, so that no tag is cut."""
    return _ATOM.findall(text)


def shared_start(*sequences: Sequence[T]) -> list[T]:
    return [items[0] for items in takewhile(lambda items: len(set(items)) == 1, zip(*sequences, strict=False))]


def common_prefix(*texts: str) -> str:
    return "".join(shared_start(*map(atoms, texts)))


def common_suffix(*texts: str) -> str:
    return "".join(reversed(shared_start(*(atoms(text)[::-1] for text in texts))))


def to_pattern(text: str, placeholders: Mapping[str, str] = {}) -> str:
    """A regular expression that takes any white space between the atoms, and none around them."""
    patterns = {**_PATTERNS, **placeholders}
    words = (
        word
        for atom in atoms(text)
        for word in (_WORD_OR_SIGN.findall(atom) if "⟨" in atom or atom.isspace() else [atom])
    )
    return r"\s*".join(patterns.get(word) or regex.escape(word) for word in words)


def either(patterns: Iterable[str]) -> str:
    """Empty patterns are left out."""
    return f"(?:{'|'.join(filter(None, patterns)) or '(?!)'})"


def through_first_tag(text: str) -> str:
    """Empty if it has none."""
    return text[: tag.end()] if (tag := TAG.search(text)) else ""


def before_any(text: str, markers: Iterable[str]) -> str:
    return text[: min((text.index(marker) for marker in markers if marker in text), default=len(text))]
