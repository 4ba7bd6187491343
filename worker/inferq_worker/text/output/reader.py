"""Text that arrives in pieces, for parsers that are written as generators. They yield when they need more.

A marker is found as if the text came a character at a time: the one that ends first wins. So no split can matter.
"""

from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

import regex

T = TypeVar("T")
Reading = Generator[None, None, T]
Pattern = regex.Pattern[str]
Match = regex.Match[str]
Emit = Callable[[str], object]

# What may yet become a marker is read again for each character. The limit keeps the time linear.
_MAX_MARKER_CHARS = 512
_MAX_HELD_SPACES = 256


@lru_cache(4096)
def compiled(pattern: str) -> Pattern:
    """A marker may end in a group named `rest`, which must be there but is left unread."""
    return regex.compile(pattern, regex.DOTALL)


class Reader:
    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self.ended = False

    def feed(self, text: str, last: bool) -> None:
        self._text, self._position, self.ended = self._text[self._position :] + text, 0, last

    def rest(self) -> str:
        text, self._position = self._text[self._position :], len(self._text)
        return text

    def ends_within(self, pattern: str) -> bool:
        """Whether the text has ended, and all that is unread is the beginning of this marker."""
        short = self.ended and len(self._text) - self._position < _MAX_MARKER_CHARS
        return short and compiled(pattern).match(self._text, self._position, partial=True) is not None

    def take(self, pattern: str) -> Reading[Match | None]:
        """Read the marker if it comes next, and otherwise nothing."""
        marker = compiled(pattern)
        for length in range(1, _MAX_MARKER_CHARS):
            while self._position + length > len(self._text):
                if self.ended:
                    return None
                yield
            found = marker.match(self._text, self._position, self._position + length, partial=True)
            if not found or not found.partial:
                return found and self._pass(found)
        return None

    def until(self, pattern: str, emit: Emit) -> Reading[Match | None]:
        """Emit the text before the marker. If the text ends first, what might have begun the marker stays unread."""
        marker, held = compiled(pattern), 0
        while True:
            text, start = self._text, self._position
            end = start + held
            if not held and _start_of(marker.search(text, start, partial=True), len(text)) == len(text):
                start = end = len(text)
            while end < len(text):
                end += 1
                found = marker.search(text, start, end, partial=True)
                if found and not found.partial:
                    emit(text[self._position : found.start()])
                    return self._pass(found)
                start = _start_of(found, end) if end - start < _MAX_MARKER_CHARS else end
            emit(text[self._position : start])
            self._position, held = start, end - start
            if self.ended:
                return None
            yield

    def _pass(self, found: Match) -> Match:
        self._position = found.start("rest") if group(found, "rest") else found.end()
        return found


def group(found: Match, name: str) -> str:
    return (name in found.re.groupindex and found[name]) or ""


def read_part(found: Match) -> str:
    return found[0].removesuffix(group(found, "rest"))


def _start_of(found: Match | None, end: int) -> int:
    return found.start() if found else end


class Trimmed:
    """Holds back white space until more text follows, so that it can be dropped beside a marker."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._held = ""
        self._stripping = False

    def add(self, text: str) -> None:
        text = text.lstrip() if self._stripping else self._held + text
        certain = max(len(text.rstrip()), len(text) - _MAX_HELD_SPACES)
        self._held = text[certain:]
        if certain:
            self._stripping = False
            self._emit(text[:certain])

    def strip(self) -> None:
        """Drop the white space before this point, and after it."""
        self._held, self._stripping = "", True

    def flush(self) -> None:
        self._emit(self._held)
        self._held = ""
