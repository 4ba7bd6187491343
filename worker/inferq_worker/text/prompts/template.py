"""A model's chat template, and what it can be told."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Json
from inferq_worker.text.output.tool_formats import ToolFormat, format_of

_PROBE = "inferq-probe"
_QUESTION = {"role": "user", "content": "a"}


class ChatTemplate:
    def __init__(self, source: str, variables: Mapping[str, str]) -> None:
        self._variables = variables
        # The options and helpers that transformers gives a template.
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = _to_json
        jinja.globals.update(raise_exception=_refuse, strftime_now=lambda pattern: datetime.now().strftime(pattern))
        # {% generation %} marks the assistant's text for training. `with` is a block that likewise does nothing.
        self._template = jinja.from_string(re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", source))
        self._reserved = {*jinja.globals, *variables, "messages", "tools", "add_generation_prompt"}
        # Most templates test whether tools is none. Those made only for tool use loop over it regardless.
        self._no_tools: list[Json] | None = None
        if not self._try([_QUESTION]) and self._try([_QUESTION], []):
            self._no_tools = []
        self.reasons = "<think" in source or "</think>" in source
        self.takes_strings = self._shows([{"role": "user", "content": _PROBE}])
        self.takes_parts = self._shows([{"role": "user", "content": [{"type": "text", "text": _PROBE}]}])
        self.takes_system = self._shows([self._turn("system", _PROBE), self._turn("user", "a")])
        self.tool_format = self._find_tool_format()
        self.image_mark = self._find_image_mark()

    def render(self, messages: list[Json], tools: list[Json] | None = None, options: Json | None = None) -> str:
        if taken := sorted(self._reserved.intersection(options or ())):
            param = f"chat_template_kwargs.{taken[0]}"
            raise InferqError(f"{param}: this variable cannot be set", "unsupported_parameter", param)
        fixed = {
            "messages": messages,
            "tools": self._no_tools if tools is None else tools,
            "add_generation_prompt": True,
        }
        try:
            return self._template.render({**(options or {}), **self._variables, **fixed})
        except Exception as error:
            # A template is a program, and what it does not expect can raise any type of error.
            raise InferqError(f"The model's chat template refused the messages: {error}", param="messages") from None

    def _try(self, messages: list[Json], tools: list[Json] | None = None) -> str:
        try:
            return self.render(messages, tools)
        except InferqError:
            return ""

    def _turn(self, role: str, text: str) -> Json:
        return {"role": role, "content": text if self.takes_strings else [{"type": "text", "text": text}]}

    def _shows(self, messages: list[Json]) -> bool:
        """Whether the probe comes through as text, and not as the printout of a list."""
        text = self._try(messages)
        return _PROBE in text and f"'{_PROBE}'" not in text

    def _find_tool_format(self) -> ToolFormat | None:
        """By how it writes a call: templates of different formats use the same words, such as <tool_call>."""
        name, call_id = "inferq_probe", "a" * 9
        parameters = {"type": "object", "properties": {"a": {"type": "integer", "description": "a"}}}
        tools = [{"type": "function", "function": {"name": name, "description": "a", "parameters": parameters}}]
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": {"a": 1}}}
        history = [
            self._turn("user", "a"),
            self._turn("assistant", "") | {"tool_calls": [call]},
            self._turn("tool", "a") | {"tool_call_id": call_id},
        ]
        return format_of(self._try(history, tools), name, '{"a": 1}') if name in self._try(history[:1], tools) else None

    def _find_image_mark(self) -> str | None:
        """What it writes for an image, if that is in the image's place and the same for each."""
        text, image = {"type": "text", "text": _PROBE}, {"type": "image"}
        between = self._try([{"role": "user", "content": [text, image, text, image, text]}]).split(_PROBE)[1:-1]
        return between[0].strip() or None if self.takes_parts and len(between) == 2 and len(set(between)) == 1 else None


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
