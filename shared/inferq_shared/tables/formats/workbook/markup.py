"""XML elements with their places in the file, so that an edit leaves every other byte alone.

Elements go by their local names, which are the same under any prefix, and in strict and transitional OOXML.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol
from xml.parsers import expat
from xml.sax.saxutils import quoteattr

# Enough for a link and a merged range in every row of a full sheet. Cells are streamed, and do not count.
_MAX_ELEMENTS = 3 * 2**20
_START_TAG = re.compile(rb"""<[^>"']*(?:(?:"[^"]*"|'[^']*')[^>"']*)*>""")
_ATTRIBUTE = re.compile(rb"""\s+([^\s=]+)\s*=\s*(?:"[^"]*"|'[^']*')""")
_ESCAPE = re.compile("_x([0-9A-Fa-f]{4})_")
_LIKE_AN_ESCAPE = re.compile("_(?=x[0-9A-Fa-f]{4}_)")


class Edit(NamedTuple):
    """Replaces the bytes from `start` up to `end`."""

    start: int
    end: int
    text: str


@dataclass(slots=True, eq=False)
class Element:
    data: bytes = field(repr=False)
    # With its colon, or empty.
    prefix: str
    name: str
    attributes: dict[str, str]
    start: int
    # Where its end tag begins.
    close: int = 0
    text: str = ""
    children: list["Element"] = field(default_factory=list)

    def find_all(self, *path: str) -> list["Element"]:
        found = [self]
        for name in path:
            found = [child for parent in found for child in parent.children if child.name == name]
        return found

    def find(self, *path: str) -> "Element | None":
        return next(iter(self.find_all(*path)), None)

    def flag(self, name: str) -> bool:
        return self.attributes.get(name) in ("1", "true")

    @property
    def start_tag(self) -> bytes:
        found = _START_TAG.match(self.data, self.start)
        return found[0] if found else b""

    @property
    def end(self) -> int:
        tag = self.start_tag
        return self.start + len(tag) if tag.endswith(b"/>") else self.data.index(b">", self.close) + 1

    def set(self, name: str, value: object) -> Edit:
        """None removes the attribute."""
        text = "" if value is None else f" {name}={quoteattr(str(value))}"
        for found in _ATTRIBUTE.finditer(self.start_tag):
            if found[1] == name.encode():
                return Edit(self.start + found.start(), self.start + found.end(), text)
        after_name = self.start + len(f"<{self.prefix}{self.name}".encode())
        return Edit(after_name, after_name, text)

    def append(self, markup: str) -> Edit:
        if self.start_tag.endswith(b"/>"):
            return Edit(self.end - 2, self.end, f">{markup}</{self.prefix}{self.name}>")
        return Edit(self.close, self.close, markup)

    def insert_before(self, markup: str) -> Edit:
        return Edit(self.start, self.start, markup)

    def replace(self, markup: str) -> Edit:
        return Edit(self.start, self.end, markup)

    def replace_text(self, markup: str) -> Edit:
        return Edit(self.start + len(self.start_tag), self.close, markup)


class Stream(Protocol):
    """Takes the content of an element that is too large for a tree."""

    name: str

    def attach(self, parser: expat.XMLParserType, tree: "TreeBuilder") -> None:
        """Sets the parser's handlers. At the element's end tag, they call `tree.resume`."""


class TreeBuilder:
    def __init__(self, data: bytes, stream: Stream | None = None) -> None:
        self._data, self._stream, self._offset, self._count = data, stream, 0, 0
        self._open = [Element(data, "", "", {}, 0)]
        self._parser = expat.ParserCreate()
        self._parser.buffer_text = True
        self._parser.StartDoctypeDeclHandler = _refuse_doctype
        self._attach()

    def build(self, start: int, end: int | None) -> Element:
        self._offset = start
        self._parser.Parse(memoryview(self._data)[start:end], True)
        return self._open[0].children[0]

    def resume(self) -> None:
        self._attach()
        self._end("")

    def _attach(self) -> None:
        self._parser.StartElementHandler = self._start
        self._parser.EndElementHandler = self._end
        self._parser.CharacterDataHandler = self._characters

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        self._count += 1
        if self._count > _MAX_ELEMENTS:
            raise ValueError(f"a part has more than {_MAX_ELEMENTS:,} XML elements")
        prefix, colon, name = tag.rpartition(":")
        element = Element(self._data, prefix + colon, name, attributes, self._offset + self._parser.CurrentByteIndex)
        self._open[-1].children.append(element)
        self._open.append(element)
        if self._stream and name == self._stream.name:
            self._stream.attach(self._parser, self)

    def _end(self, _tag: str) -> None:
        self._open.pop().close = self._offset + self._parser.CurrentByteIndex

    def _characters(self, text: str) -> None:
        if not self._open[-1].children:
            self._open[-1].text += text


def parse(data: bytes, stream: Stream | None = None) -> Element:
    return TreeBuilder(data, stream).build(0, None)


def parse_at(data: bytes, start: int, close: int) -> Element:
    """One element out of a larger document, given where its start tag and its end tag begin."""
    return TreeBuilder(data).build(start, Element(data, "", "", {}, start, close).end)


def spliced(data: bytes, edits: Iterable[Edit]) -> Iterator[bytes]:
    """Insertions at one place keep the order in which they were given."""
    position = 0
    for edit in sorted(edits, key=lambda edit: edit[:2]):
        yield data[position : edit.start] + edit.text.encode()
        position = edit.end
    yield data[position:]


def empty_element(tag: str, attributes: Mapping[str, object]) -> str:
    return f"<{tag}{''.join(f' {name}={quoteattr(str(value))}' for name, value in attributes.items())}/>"


def decode_escapes(text: str) -> str:
    """OOXML writes _x000D_ for a UTF-16 unit that XML cannot hold."""
    if "_x" not in text:
        return text
    units = _ESCAPE.sub(lambda found: chr(int(found[1], 16)), text)
    return units.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def protect_escapes(text: str) -> str:
    """Text that happens to spell an escape must not be read as one."""
    return _LIKE_AN_ESCAPE.sub("_x005F_", text)


def _refuse_doctype(*_declaration: object) -> None:
    # OOXML forbids one, and its entities could expand without limit.
    raise ValueError("its XML has a document type declaration")
