"""Separates an answer's reasoning from the rest, and drops the markers around its content."""

from collections.abc import Sequence
from typing import NamedTuple

from inferq_worker.text.formats.answer import AnswerFormat, Section, Start
from inferq_worker.text.formats.notation import TAG, either, to_pattern
from inferq_worker.text.output.reader import Reader, Reading, Trimmed, group

# Stands where a message ends and another may begin. No decoded text holds a lone surrogate.
BREAK = "\udc00"


class Piece(NamedTuple):
    text: str
    is_reasoning: bool = False


class Sections:
    def __init__(self, form: AnswerFormat, start: Start, constrained: bool = False) -> None:
        """`constrained`: a grammar shapes the content, which may then spell any marker."""
        self._format = form
        self._constrained = constrained
        self._reader = Reader()
        self._pieces: list[Piece] = []
        self._thought = Trimmed(lambda text: self._pieces.append(Piece(text, is_reasoning=True)))
        self._stripping = bool(form.content.opener) and not start.continues
        self._done = False
        self.inside = start.place == "reasoning" and (start.may_reason or not constrained)
        self._reading = self._read(start)

    @property
    def passing(self) -> bool:
        """All further text is content, as it is."""
        return self._done and not self._stripping

    def push(self, text: str, *, last: bool = False) -> list[Piece]:
        self._reader.feed(text, last)
        next(self._reading, None)
        if self._done:
            self._add(self._reader.rest())
        pieces, self._pieces = self._pieces, []
        return pieces

    def _read(self, start: Start) -> Reading[None]:
        sections: Sequence[Section] = () if self._constrained else self._format.all_reasoning
        if start.reasoning and self.inside:
            # Some models write the opener again.
            yield from self._reader.take(either([to_pattern(start.unwritten), rf"\s*{start.reasoning.opens}"]))
            yield from self._reasoning(start.reasoning)
        elif start.reasoning and start.may_reason and self._constrained:
            if (yield from self._reader.take(rf"\s*{start.reasoning.opens}")):
                yield from self._reasoning(start.reasoning)
        elif start.place == "content" and self._format.content.marked:
            yield from self._content()
        yield from self._messages(sections)
        if not self._constrained:
            yield from self._unmarked_content()
        self._done = True

    def _messages(self, sections: Sequence[Section]) -> Reading[None]:
        """Read marked sections, until something else comes."""
        form = self._format
        # A model that skips its reasoning may write the closer alone.
        stray = [form.reasoning.closer] if form.reasoning and sections else []
        fillers = [*form.fillers, *stray, *(form.ends if form.content.marked else ())]
        openers = [f"(?P<reasoning{n}>{section.opens})" for n, section in enumerate(sections)]
        openers += [f"(?P<content>{section.opens})" for section in (form.content, form.preamble) if section.marked]
        if not (markers := [*openers, *map(to_pattern, fillers)]):
            return
        while found := (yield from self._reader.take(rf"\s*{either(markers)}")):
            self._stripping = True
            if group(found, "content"):
                yield from self._content()
            for n, section in enumerate(sections):
                if group(found, f"reasoning{n}"):
                    yield from self._reasoning(section)
        if self._reader.ends_within(rf"\s*{either(markers)}"):
            self._add(_unless_marker(self._reader.rest()))

    def _reasoning(self, section: Section, strips: bool = True) -> Reading[None]:
        self.inside = True
        self._thought.strip()
        if (yield from self._reader.until(section.closes, self._thought.add)):
            self.inside = False
            self._stripping |= strips
        else:
            self._thought.add(_unless_marker(self._reader.rest()))

    def _content(self) -> Reading[None]:
        form = self._format
        closers = [form.content.closer, form.preamble.closer, *form.ends]
        if self._constrained:
            patterns = [to_pattern(closer) for closer in closers if TAG.search(closer)]
        else:
            patterns = [*map(to_pattern, closers), *form.content.other_closers]
        if (yield from self._reader.until(either(patterns), self._add)):
            self._pieces.append(Piece(BREAK))
        else:
            self._add(_unless_marker(self._reader.rest()))

    def _unmarked_content(self) -> Reading[None]:
        form = self._format
        section = form.reasoning if form.reasoning and form.reasoning.anywhere else None
        markers = [f"(?P<reasoning>{section.opens})" if section else "", to_pattern(form.trailer)]
        while any(markers) and (found := (yield from self._reader.until(either(markers), self._add))):
            if section and group(found, "reasoning"):
                yield from self._reasoning(section, strips=False)

    def _add(self, text: str) -> None:
        if text := text.lstrip() if self._stripping else text:
            self._stripping = False
            self._pieces.append(Piece(text))


def _unless_marker(held: str) -> str:
    """An answer that ends within a marker of several tags leaves nothing of it."""
    return "" if TAG.search(held) else held
