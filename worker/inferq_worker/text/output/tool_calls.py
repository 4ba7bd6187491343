"""Separates tool calls from the rest of an answer. It reads a character at a time, so no split can matter."""

import json
import re
import secrets
from collections.abc import Collection

import regex

from inferq_shared.protocol.jobs import Json
from inferq_worker.text.output.stops import partial_match
from inferq_worker.text.output.tool_formats import ToolFormat

# The usual start of a call, after which its arguments can be streamed. Any other order is parsed when complete.
_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)
# Text that is held back is read again for each character, so endless white space would take quadratic time.
_MAX_GAP_CHARS = 256


class _Object:
    """Follows the nesting of a JSON object whose first brace has been read."""

    def __init__(self) -> None:
        self.text = "{"
        self.depth = 1
        self._in_string = False
        self._escaped = False

    def add(self, char: str) -> None:
        self.text += char
        if self._escaped:
            self._escaped = False
        elif self._in_string:
            self._escaped, self._in_string = char == "\\", char != '"'
        else:
            self._in_string = char == '"'
            self.depth += (char in "{[") - (char in "}]")


class ToolCalls:
    def __init__(self, tool_format: ToolFormat, names: Collection[str], parallel: bool) -> None:
        self._format = tool_format
        self._names = names
        self._parallel = parallel
        markers = "|".join(regex.escape(marker) for marker in (tool_format.opener, tool_format.closer) if marker)
        self._filler = regex.compile(rf"(?:{markers}|[\s,;\[\]])*")
        named = r"(?:(?P<name>[\w.:-]+)(?:\[CALL_ID\]\w+)?\[ARGS\])?" if tool_format.opener == "[TOOL_CALLS]" else ""
        # What may come between a marker, or a call, and the next call's first brace.
        self._lead = regex.compile(self._filler.pattern + named + r"\{")
        self._expecting = tool_format.bare
        self._after_call = False
        self._gap = ""
        self._object: _Object | None = None
        # Within the object: the depth at which the arguments end, while they are being streamed.
        self._arguments_depth: int | None = None
        self._opened = False
        self._deltas: list[Json] = []
        self.count = 0
        self.stopped = False

    def push(self, text: str, *, last: bool = False) -> list[Json]:
        for char in text:
            if self.stopped:
                break
            if self._object:
                self._read_object(self._object, char)
            elif self._expecting:
                self._read_lead(char)
            else:
                self._read_text(char)
        if last and not self._opened and not self.stopped:
            self._pass_as_text(self._object.text if self._object else "")
        deltas, self._deltas = self._deltas, []
        return deltas

    def _read_text(self, char: str) -> None:
        text, opener = self._gap + char, self._format.opener
        self._expecting = text.endswith(opener)
        # White space before a call is dropped with its marker.
        certain = len(text[: -len(opener) if self._expecting else partial_match(text, opener)].rstrip())
        certain = max(certain, len(text) - _MAX_GAP_CHARS)
        self._add_content(text[:certain])
        self._gap = text[certain:]

    def _read_lead(self, char: str) -> None:
        lead = self._lead.fullmatch(self._gap + char, partial=True)
        if not lead or len(self._gap) > 2 * _MAX_GAP_CHARS:
            self._pass_as_text("")
            self._read_text(char)
        elif lead.partial:
            self._gap += char
        else:
            self._object = _Object()
            if name := lead.groupdict().get("name"):
                self._open_call(name, "{", arguments_depth=0)

    def _read_object(self, call: _Object, char: str) -> None:
        call.add(char)
        if self._arguments_depth is not None:
            self._add_arguments(char)
            if call.depth == self._arguments_depth:
                self._arguments_depth = None
        elif char == "{" and not self._opened and (head := _HEAD.fullmatch(call.text)) and self._is_call(head[1]):
            self._open_call(head[1], "{", arguments_depth=1)
        if call.depth == 0:
            if self._opened or self._add_whole_call(call.text):
                self._gap, self._after_call, self.stopped = "", True, not self._parallel
            else:
                self._pass_as_text(call.text)
            self._object, self._opened = None, False

    def _add_whole_call(self, text: str) -> bool:
        try:
            call = json.loads(text)
            name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
            arguments = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            f"{name}{arguments}".encode()
        except (ValueError, KeyError, RecursionError):
            return False
        if is_call := isinstance(name, str) and self._is_call(name):
            self._open_call(name, arguments, arguments_depth=None)
        return is_call

    def _is_call(self, name: str) -> bool:
        """With no marker, a JSON answer that happens to have a name is not a call."""
        return name in self._names or self._format.opener in self._gap

    def _open_call(self, name: str, arguments: str, arguments_depth: int | None) -> None:
        call = {"index": self.count, "id": f"call_{secrets.token_hex(12)}", "type": "function"}
        self._deltas.append({"tool_calls": [{**call, "function": {"name": name, "arguments": ""}}]})
        self.count += 1
        self._opened, self._arguments_depth = True, arguments_depth
        self._add_arguments(arguments)

    def _add_arguments(self, text: str) -> None:
        if self._deltas and "tool_calls" in self._deltas[-1] and "id" not in self._deltas[-1]["tool_calls"][0]:
            self._deltas[-1]["tool_calls"][0]["function"]["arguments"] += text
        else:
            self._deltas.append({"tool_calls": [{"index": self.count - 1, "function": {"arguments": text}}]})

    def _pass_as_text(self, text: str) -> None:
        """What looked like the start of a call was text after all."""
        filler = self._filler.match(self._gap)
        self._add_content(self._gap[filler.end() if filler and self._after_call else 0 :] + text)
        self._gap, self._expecting, self._after_call = "", False, False

    def _add_content(self, text: str) -> None:
        if self._deltas and "content" in self._deltas[-1]:
            self._deltas[-1]["content"] += text
        elif text:
            self._deltas.append({"content": text})
