"""From bytes to text: incremental UTF-8, then stop strings. Any split of the same bytes gives the same text."""

import codecs
from collections.abc import Sequence


class Output:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        # Text that may yet turn out to begin a stop string.
        self._held = ""
        self.stopped = False

    def push(self, piece: bytes, *, last: bool = False) -> str:
        """Returns the text that is now certain to be part of the answer."""
        text = self._held + self._decoder.decode(piece, final=last)
        # The stop that ends first wins, as it would if the text came a character at a time.
        if found := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)[1]]
        certain = len(text) if last else min((_partial_match(text, stop) for stop in self._stops), default=len(text))
        self._held = text[certain:]
        return text[:certain]


def _partial_match(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts; the text's length if there is none."""
    start = max(0, len(text) - len(stop) + 1)
    while (start := text.find(stop[0], start)) >= 0:
        if stop.startswith(text[start:]):
            return start
        start += 1
    return len(text)
