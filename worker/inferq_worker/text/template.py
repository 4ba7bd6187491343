"""A model's chat template, and what it can be told."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from inferq_shared.errors import InferqError
from inferq_shared.jobs import Json
from inferq_worker.text.tool_formats import format_of

_PROBE = "inferq-probe"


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
        self.tool_format = format_of(source)
        self.reasons = "<think" in source or "</think>" in source
        self.takes_strings = self._shows([{"role": "user", "content": _PROBE}])
        self.takes_parts = self._shows([{"role": "user", "content": [{"type": "text", "text": _PROBE}]}])
        content = (lambda text: text) if self.takes_strings else (lambda text: [{"type": "text", "text": text}])
        self.takes_system = self._shows(
            [{"role": "system", "content": content(_PROBE)}, {"role": "user", "content": content("a")}]
        )

    def render(self, messages: list[Json], tools: list[Json] | None = None, options: Json | None = None) -> str:
        fixed = {**self._variables, "messages": messages, "tools": tools, "add_generation_prompt": True}
        try:
            return self._template.render({**(options or {}), **fixed})
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            raise InferqError(f"The model's chat template refused the messages: {error}", param="messages") from None

    def _shows(self, messages: list[Json]) -> bool:
        """Whether the probe comes through as text, and not as the printout of a list."""
        try:
            text = self.render(messages)
        except InferqError:
            return False
        return _PROBE in text and f"'{_PROBE}'" not in text


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
