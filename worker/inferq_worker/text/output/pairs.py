"""Turns arguments that are written one by one into JSON, typed by the tool's schema. Strings stream."""

from typing import Any

import regex

from inferq_shared.protocol.text.requests import Schema
from inferq_worker.text.formats.calls import ESCAPING_QUOTES, CallFormat, Pairs
from inferq_worker.text.formats.notation import KEY, atoms, common_prefix, either, through_first_tag, to_pattern
from inferq_worker.text.formats.schemas import branches, member
from inferq_worker.text.output.reader import Emit, Match, Reader, Reading, group
from inferq_worker.text.output.values import ESCAPE, decode, read_value, to_json, unescape

_MAX_NESTING = 32


class PairMarkers:
    """A format's regular expressions."""

    def __init__(self, form: CallFormat, pairs: Pairs) -> None:
        self.pairs = pairs
        # As much of the tail as tells it from another argument, so that a model may leave out the rest.
        tail = form.tail.strip()
        shared = common_prefix(tail, (pairs.separator + pairs.before).strip())
        mark = shared + next(iter(atoms(tail.removeprefix(shared).lstrip())), "")
        self.end = to_pattern(mark)
        self.rest_of_tail = tail.removeprefix(shared).lstrip().removeprefix(mark.removeprefix(shared))
        self.before = to_pattern(pairs.before)
        separator = rf"(?:{to_pattern(pairs.separator)}\s*)?"
        self.next = rf"\s*{separator}{either([self.before, f'(?P<end>{self.end})'])}"
        self.after = to_pattern(pairs.after)
        # A string may hold its own closer, so that counts only where the call goes on from it.
        if pairs.after.strip() or pairs.quote not in ESCAPING_QUOTES:
            following = [separator + self.before, self.end, self.after if pairs.item else ""]
        else:
            ends = (tail + more for more in (form.between, form.closer) if more is not None)
            following = [to_pattern(pairs.separator + pairs.before, {KEY: r"[\w.-]+"})]
            following += [to_pattern(through_first_tag(end) or end) for end in ends]
        self.value_end = rf"{self.after}(?P<rest>\s*{either(following)})"
        self.padding_before = regex.escape(pairs.before[len(pairs.before.rstrip()) :])
        self.padding_after = regex.escape(pairs.after.removesuffix(pairs.after.lstrip()))
        self.quotes = [quote for quote in dict.fromkeys([pairs.quote, *ESCAPING_QUOTES]) if quote]


class PairReader:
    """Reads one call's arguments."""

    def __init__(self, reader: Reader, markers: PairMarkers, parameters: Schema, emit: Emit) -> None:
        self._reader = reader
        self._markers = markers
        self._pairs = markers.pairs
        self._root = parameters
        self._emit = emit

    def read(self) -> Reading[bool]:
        """Returns whether they are whole. If not, the JSON is left open, so that no client runs half a call."""
        schemas, lead = branches({"type": "object", **self._root}, self._root), ""
        self._emit("{")
        while (found := (yield from self._reader.take(self._markers.next))) and not group(found, "end"):
            self._emit(f"{lead}{to_json(found['key'])}: ")
            lead = ", "
            if not (yield from self._value(found, member(schemas, found["key"], self._root))):
                self._reader.rest()
                return False
        if not found and self._reader.ends_within(self._markers.next):
            self._reader.rest()
            return False
        self._emit("}")
        return True

    def _value(self, before: Match, schemas: list[Schema]) -> Reading[bool]:
        markers, pairs = self._markers, self._pairs
        types = {schema["type"] for schema in schemas}
        if markers.padding_before:
            yield from self._reader.take(markers.padding_before)
        quote = ""
        if pairs.quote and (
            found := (yield from self._reader.take(rf"\s*{either(map(regex.escape, markers.quotes))}"))
        ):
            quote = found[0].lstrip()
        if quote or (pairs.type_words and before["type"] == pairs.type_words["string"]):
            types = {"string"} if "string" in types else types
        elif pairs.quote or pairs.type_words:
            # The format says that it is not a string. Only a schema that allows nothing else overrules it.
            types = {"string", "null"} if types == {"string"} else types - {"string"}
            return (yield from self._whole(schemas, types, quote))
        if types != {"string"}:
            return (yield from self._whole(schemas, types, quote))
        self._emit('"')
        if whole := (yield from self._text(quote, lambda text: self._emit(to_json(text)[1:-1]))):
            self._emit('"')
        return whole

    def _whole(self, schemas: list[Schema], types: set[str], quote: str) -> Reading[bool]:
        """A value that cannot be streamed, since its type shows only at its end."""
        texts: list[str] = []
        if self._pairs.item:
            values = yield from self._tree(schemas, _MAX_NESTING)
        elif quote or self._markers.after:
            whole = yield from self._text(quote, texts.append)
            values = [self._decode("".join(texts), schemas, types)] if whole else []
        else:
            whole = yield from read_value(self._reader, texts.append, self._markers.quotes)
            values = [self._decode("".join(texts).strip(), schemas, types)] if whole else []
        for value in values:
            self._emit(to_json(value))
        return bool(values)

    def _decode(self, text: str, schemas: list[Schema], types: set[str]) -> Any:
        listed = "string" in types and any(text in schema.get("enum", ()) for schema in schemas)
        return text if listed else decode(text, types, self._pairs.quote)

    def _text(self, quote: str, emit: Emit) -> Reading[bool]:
        """Read up to the value's closer."""
        markers, (opener, closer) = self._markers, self._pairs.wrapper
        wrapped = opener and (yield from self._reader.take(regex.escape(opener)))
        end = f"(?:{regex.escape(closer)})?" if wrapped else regex.escape(quote)
        ends = [f"{end}(?:{markers.padding_after})?{markers.value_end}"]
        ends += [f"(?P<escape>{ESCAPE})"] if quote in ESCAPING_QUOTES else []
        while (found := (yield from self._reader.until(either(ends), emit))) and group(found, "escape"):
            emit(unescape(found[0]))
        return found is not None

    def _tree(self, schemas: list[Schema], depth: int) -> Reading[list[Any]]:
        """A value whose members are tagged as arguments are. Returns it in a list, which is empty if it is cut off."""
        types = {schema["type"] for schema in schemas}
        members = []
        while depth and (found := (yield from self._reader.take(rf"\s*{self._markers.before}"))):
            if not (value := (yield from self._tree(member(schemas, found["key"], self._root), depth - 1))):
                return []
            members.append((found["key"], value[0]))
        texts: list[str] = []
        if not (yield from self._text("", texts.append)):
            return []
        if members:
            listed = "array" in types and all(key == self._pairs.item for key, _ in members)
            return [[value for _, value in members] if listed else dict(members)]
        if text := "".join(texts):
            return [self._decode(text, schemas, types)]
        empty: dict[str, Any] = {"string": "", "array": [], "object": {}}
        return [next((value for name, value in empty.items() if name in types), None)]
