"""Stop strings."""

from collections.abc import Sequence


class Stops:
    def __init__(self, stops: Sequence[str], count: int = 1) -> None:
        self._stops = stops
        self._remaining = count
        # Text that may yet turn out to begin a stop string.
        self._held = ""
        self.stopped = False
        # Meanwhile a stop string is ordinary text.
        self.suspended = False

    def push(self, text: str, *, last: bool = False) -> str:
        """Returns the text that is now certain to come before the stop."""
        passed, text = "", self._held + text
        # The stop that ends first wins, as it would if the text came a character at a time.
        while found := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            end, start = min(found)
            self._remaining -= not self.suspended
            if not self._remaining:
                self.stopped = True
                return passed + text[:start]
            passed, text = passed + text[:end], text[end:]
        certain = len(text) if last else min((partial_match(text, stop) for stop in self._stops), default=len(text))
        self._held = text[certain:]
        return passed + text[:certain]


def partial_match(text: str, marker: str) -> int:
    """Where the longest ending of `text` that begins `marker` starts; the text's length if there is none."""
    start = max(0, len(text) - len(marker) + 1)
    while (start := text.find(marker[0], start)) >= 0:
        if marker.startswith(text[start:]):
            return start
        start += 1
    return len(text)
