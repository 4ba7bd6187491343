"""Separates the reasoning at the start of a message from the answer."""

import re
from typing import Literal

from inferq_worker.text.output.stops import partial_match

OPEN, CLOSE = "<think>", "</think>"


def opened_by(prompt_ending: str) -> bool:
    """RWKV's prompt stops short of the tag's last character."""
    return re.search(r"<think(>\s*)?$", prompt_ending) is not None


class Reasoning:
    def __init__(self, prompt_ending: str) -> None:
        self._state: Literal["start", "inside", "after", "answer"] = "inside" if opened_by(prompt_ending) else "start"
        self._tag_unfinished = prompt_ending.endswith(OPEN[:-1])
        self._begun = False
        self._held = ""

    @property
    def inside(self) -> bool:
        return self._state == "inside"

    def push(self, text: str, *, last: bool = False) -> tuple[str, str]:
        """Returns what is now certain to be reasoning, and answer. White space around the tags is dropped."""
        if self._tag_unfinished and text:
            self._tag_unfinished, text = False, text.removeprefix(">")
        reasoning, text, self._held = "", self._held + text, ""
        if self._state == "start":
            if text.lstrip().startswith(OPEN):
                self._state, text = "inside", text.lstrip().removeprefix(OPEN)
            elif OPEN.startswith(text.lstrip()) and not last:
                self._held, text = text, ""
            else:
                self._state = "answer"
        if self._state == "inside":
            reasoning, closed, text = (text if self._begun else text.lstrip()).partition(CLOSE)
            certain = len((reasoning if closed or last else reasoning[: partial_match(reasoning, CLOSE)]).rstrip())
            reasoning, self._held = reasoning[:certain], "" if closed else reasoning[certain:]
            self._begun |= bool(reasoning)
            self._state = "after" if closed else "inside"
        if self._state == "after" and (text := text.lstrip()):
            self._state = "answer"
        return reasoning, text
