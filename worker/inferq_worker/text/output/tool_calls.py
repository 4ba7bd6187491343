"""Separates tool calls from the rest of an answer."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from inferq_shared.protocol.jobs import Json
from inferq_shared.protocol.text.requests import Schema
from inferq_worker.text.formats.answer import Section
from inferq_worker.text.formats.calls import CallFormat, Envelope
from inferq_worker.text.formats.notation import PLACEHOLDER, atoms, either, to_pattern
from inferq_worker.text.output.pairs import PairMarkers, PairReader
from inferq_worker.text.output.reader import Match, Reader, Reading, Trimmed, group, read_part
from inferq_worker.text.output.sections import BREAK
from inferq_worker.text.output.values import read_value, to_json

_MEMBER = r'\s*,?\s*"(?P<key>[^"\\]*)"\s*:\s*(?P<rest>\S)'
# Models confuse these.
_ARGUMENTS_KEYS = ("arguments", "parameters")
_INVALID = object()


class ToolCalls(ABC):
    """Turns text into deltas of content and of calls."""

    def __init__(self, parallel: bool) -> None:
        self._parallel = parallel
        self._reader = Reader()
        self._content = Trimmed(self._add_content)
        self._deltas: list[Json] = []
        self._reading = self._read()
        self.count = 0
        self.stopped = False

    def push(self, text: str, *, last: bool = False) -> list[Json]:
        self._reader.feed(text, last)
        next(self._reading, None)
        if last and not self.stopped:
            self._content.add(self._reader.rest())
            self._content.flush()
        deltas, self._deltas = self._deltas, []
        return deltas

    @abstractmethod
    def _read(self) -> Reading[None]: ...

    def _open_call(self, name: str) -> None:
        self._content.strip()
        call = {"index": self.count, "id": f"call_{secrets.token_hex(12)}", "type": "function"}
        self._deltas.append({"tool_calls": [{**call, "function": {"name": name, "arguments": ""}}]})
        self.count += 1

    def _add_whole_call(self, name: str, arguments: Any) -> None:
        text = arguments if isinstance(arguments, str) else to_json(arguments)
        self._open_call(name)
        self._add_arguments(text)

    def _add_arguments(self, text: str) -> None:
        if not (text := text.replace(BREAK, "")):
            return
        if self._deltas and "tool_calls" in self._deltas[-1] and "id" not in self._deltas[-1]["tool_calls"][0]:
            self._deltas[-1]["tool_calls"][0]["function"]["arguments"] += text
        else:
            self._deltas.append({"tool_calls": [{"index": self.count - 1, "function": {"arguments": text}}]})

    def _add_content(self, text: str) -> None:
        if not (text := text.replace(BREAK, "")):
            return
        if self._deltas and "content" in self._deltas[-1]:
            self._deltas[-1]["content"] += text
        else:
            self._deltas.append({"content": text})


class CallMarkers:
    """A format's regular expressions. Each that begins a call ends just before its JSON or its first argument."""

    def __init__(self, form: CallFormat, ends: tuple[str, ...] = (), strict: bool = False) -> None:
        """`strict`: a grammar holds the calls to their schemas, so what it takes for text must stay text."""
        self.envelope = form.envelope
        self.pairs = form.pairs and PairMarkers(form, form.pairs)
        follows = either([self.pairs.before, self.pairs.end]) if self.pairs else r"\{"
        rest = rf"\s*(?P<rest>{follows})"
        heads = [self.envelope.before if self.envelope else form.head, *form.other_heads]
        own = f"(?:{'|'.join(to_pattern(form.opener + head) for head in heads)}){rest}"
        own = f"(?P<unmarked>{own})" if form.unmarked else own
        tolerated = [] if strict else [f"(?:{pattern}){rest}" for pattern in form.tolerated]
        self.anywhere = either([*tolerated, "" if form.bare else own, f"(?P<break>{BREAK})"])
        self.at_start = rf"\s*{own}" if form.bare else ""
        further = [to_pattern((form.between or "") + head) + rest for head in heads]
        further += [rf"(?P<unmarked>[,;]?{rest})"] if self.envelope and not strict else []
        self.after_call = rf"\s*{either([f'(?P<unmarked>{p})' if form.unmarked else p for p in further])}"
        tail = self.envelope.after if self.envelope else self.pairs.rest_of_tail if self.pairs else form.tail
        self.tail, self.closer = _steps(tail), _steps(form.closer)
        self.ends = rf"\s*{either(map(to_pattern, ends))}" if ends else ""


def _steps(text: str) -> list[str]:
    return [
        r"\s*" + (r"[\w-]+(?P<rest>[^\w-])" if PLACEHOLDER.fullmatch(atom) else to_pattern(atom))
        for atom in atoms(text)
        if not atom.isspace()
    ]


class FormattedCalls(ToolCalls):
    """Calls in a known format, whose arguments stream."""

    def __init__(self, markers: CallMarkers, parameters: Mapping[str, Schema], parallel: bool) -> None:
        super().__init__(parallel)
        self._markers = markers
        self._parameters = parameters

    def _read(self) -> Reading[None]:
        markers, reader = self._markers, self._reader
        expected = markers.at_start
        while True:
            found = (yield from reader.take(expected)) if expected else None
            if not found and expected is markers.after_call:
                yield from self._skip(markers.closer)
                yield from self._skip([markers.ends] if markers.ends else [])
            if not (found := found or (yield from reader.until(markers.anywhere, self._content.add))):
                return
            if group(found, "break"):
                expected = markers.at_start
            elif not (yield from self._call(found)):
                expected = ""
            elif self._parallel:
                yield from self._skip(markers.tail)
                expected = markers.after_call
            else:
                self.stopped = True
                return

    def _skip(self, steps: list[str]) -> Reading[None]:
        for step in steps:
            if not (yield from self._reader.take(step)):
                return

    def _call(self, head: Match) -> Reading[bool]:
        """Returns whether a whole call was read. What turns out not to be a call becomes content."""
        markers = self._markers
        if markers.envelope:
            return (yield from self._enveloped(head, markers.envelope))
        if not self._is_call(head, name := head["name"]):
            self._content.add(read_part(head))
            return False
        self._open_call(name)
        if not markers.pairs:
            return (yield from read_value(self._reader, self._add_arguments))
        parameters = self._parameters.get(name, {})
        return (yield from PairReader(self._reader, markers.pairs, parameters, self._add_arguments).read())

    def _enveloped(self, head: Match, envelope: Envelope) -> Reading[bool]:
        """The arguments stream if the name comes before them. Any other order is parsed when complete."""
        reader, keys = self._reader, (envelope.arguments_key, *_ARGUMENTS_KEYS)
        yield from reader.take(r"\{")
        texts, opened = [read_part(head), "{"], False
        members: Json = {}
        while found := (yield from reader.take(_MEMBER)):
            name = members.get(envelope.name_key)
            if not opened and found["key"] in keys and found["rest"] == "{" and self._is_call(head, name):
                self._open_call(str(name))
                if not (opened := (yield from read_value(reader, self._add_arguments))):
                    return False
                continue
            value: list[str] = []
            yield from read_value(reader, value.append)
            texts += [read_part(found), *value]
            members[found["key"]] = _loads("".join(value))
        closed = yield from reader.take(r"\s*\}")
        name, arguments = members.get(envelope.name_key), next((members[k] for k in keys if k in members), None)
        if not opened and closed and self._is_call(head, name) and arguments is not _INVALID:
            self._add_whole_call(str(name), {} if arguments is None else arguments)
        elif not opened:
            self._content.add("".join(texts) + (closed[0] if closed else ""))
            return False
        return True

    def _is_call(self, head: Match, name: object) -> bool:
        """With no marker, an answer that happens to have a name is not a call."""
        return isinstance(name, str) and (name in self._parameters or not group(head, "unmarked"))


def _loads(text: str) -> Any:
    with suppress(ValueError):
        to_json(value := from_json(text.replace(BREAK, "")))
        return value
    return _INVALID


class ShippedCalls(ToolCalls):
    """Calls that the tokenizer's own parser reads, each when it is complete."""

    def __init__(self, section: Section, parse: Callable[[str], Mapping[str, Any]], parallel: bool) -> None:
        super().__init__(parallel)
        self._section = section
        self._parse = parse

    def _read(self) -> Reading[None]:
        while not self.stopped and (opener := (yield from self._reader.until(self._section.opens, self._content.add))):
            texts = [opener[0]]
            closer = yield from self._reader.until(self._section.closes, texts.append)
            text = ("".join(texts) + (closer[0] if closer else self._reader.rest())).replace(BREAK, "")
            if not (calls := _functions(self._parse(text).get("tool_calls"))):
                self._content.add(text)
            for function in calls if self._parallel else calls[:1]:
                self._add_whole_call(function["name"], function.get("arguments") or {})
            self.stopped = bool(calls) and not self._parallel


def _functions(parsed: Any) -> list[Json]:
    """A response template may give a call, a list of calls, or a list of such lists."""
    if isinstance(parsed, list):
        return [function for item in parsed for function in _functions(item)]
    function = parsed.get("function", parsed) if isinstance(parsed, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        return []
    with suppress(ValueError):
        to_json(function).encode()
        return [function]
    return []
