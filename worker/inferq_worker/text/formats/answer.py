"""How a model lays out an answer: reasoning, then content, then tool calls."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import regex

from inferq_worker.text.formats.calls import CallFormat
from inferq_worker.text.formats.notation import either, to_pattern


@dataclass(frozen=True)
class Section:
    """The markers around a part of an answer."""

    opener: str = ""
    closer: str = ""
    # Regular expressions for other spellings. They are parsed, but no grammar allows them.
    other_openers: tuple[str, ...] = ()
    other_closers: tuple[str, ...] = ()
    # It may open in the middle of the content too.
    anywhere: bool = False

    @cached_property
    def opens(self) -> str:
        return either([to_pattern(self.opener), *self.other_openers])

    @cached_property
    def closes(self) -> str:
        return either([to_pattern(self.closer), *self.other_closers])

    @property
    def marked(self) -> bool:
        return bool(self.opener.strip() or self.other_openers)

    @property
    def text(self) -> str:
        patterns = (pattern.replace("\\", "") for pattern in self.other_openers + self.other_closers)
        return "\n".join([self.opener, self.closer, *patterns])

    def is_open_after(self, prompt_ending: str) -> bool:
        return self.marked and _ends_with(prompt_ending, self.opens)


class Start(NamedTuple):
    """Where the prompt leaves an answer."""

    # "before": the model may open its reasoning. "after": it is not expected to.
    place: Literal["before", "reasoning", "after", "content"] = "after"
    # The reasoning that is open, or may be opened.
    reasoning: Section | None = None
    # What the prompt left of its opener for the model to write.
    unwritten: str = ""
    # The prompt ends in the middle of the content.
    continues: bool = False

    @property
    def may_reason(self) -> bool:
        """And a grammar can tell where the reasoning ends."""
        return bool(self.reasoning and self.reasoning.closer and (self.reasoning.opener or self.place == "reasoning"))


@dataclass(frozen=True)
class AnswerFormat:
    # The model's own, if it is known to reason.
    reasoning: Section | None = None
    # It reasons only after the prompt has opened the section.
    reasons_when_asked: bool = False
    # Markers that are taken for reasoning too, if an answer begins with them.
    other_reasoning: tuple[Section, ...] = ()
    content: Section = Section()
    # Content that tool calls follow.
    preamble: Section = Section()
    # The template writes it even if it is empty.
    needs_preamble: bool = False
    # What a model may write at the end of content that has no opener.
    trailer: str = ""
    # What may stand between sections, and means nothing.
    fillers: tuple[str, ...] = ()
    calls: CallFormat | None = None
    # Calls that only the tokenizer's response template describes.
    shipped_calls: Section | None = None
    # The markers with which the template ends a turn.
    ends: tuple[str, ...] = ()

    @property
    def all_reasoning(self) -> tuple[Section, ...]:
        return (self.reasoning, *self.other_reasoning) if self.reasoning else self.other_reasoning

    @property
    def text(self) -> str:
        """Holds each marker of the reasoning and the content."""
        return "\n".join(
            [*(s.text for s in (*self.all_reasoning, self.content, self.preamble)), *self.fillers, self.trailer]
        )

    def start_after(self, prompt_ending: str) -> Start:
        for known in self.all_reasoning:
            # RWKV's prompt stops short of the tag's last character.
            for unwritten in ("", ">"):
                if known.is_open_after(prompt_ending + unwritten):
                    return Start("reasoning", known, unwritten)
        if self.content.is_open_after(prompt_ending):
            return Start("content")
        if not (section := self.reasoning) or self.reasons_when_asked:
            return Start()
        # Where each section is a message, the closer leads to the next one, just as the prompt does.
        closed = rf"{section.opens}\s*{section.closes}" if self.content.marked else section.closes
        return Start() if _ends_with(prompt_ending, closed) else Start("before", section)


def _ends_with(text: str, pattern: str) -> bool:
    return regex.search(rf"{pattern}\s*$", text, regex.DOTALL) is not None
