"""A model's chat template, and what it can be told."""

import copy
import json
import re
from collections.abc import Collection, Iterator, Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import SandboxedEnvironment

from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Json

_PROBE = "inferq-probe"
_QUESTION = {"role": "user", "content": "a"}


class TemplateRefusal(InferqError):
    pass


def require_settable(options: Json, also_reserved: Collection[str] = ()) -> None:
    if taken := sorted({"messages", "tools", "add_generation_prompt", *also_reserved}.intersection(options)):
        param = f"chat_template_kwargs.{taken[0]}"
        raise InferqError(f"{param}: this variable cannot be set", "unsupported_parameter", param)


class ChatTemplate:
    def __init__(self, source: str, variables: Mapping[str, str]) -> None:
        self.source = source
        self._variables = variables
        # The options and helpers that transformers gives a template. Those in GGUF files may also append to lists.
        jinja = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        jinja.filters["tojson"] = _to_json
        jinja.globals.update(raise_exception=_refuse, strftime_now=lambda pattern: datetime.now().strftime(pattern))
        # {% generation %} marks the assistant's text for training. `with` is a block that likewise does nothing.
        self._template = jinja.from_string(re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", source))
        self._reserved = {*jinja.globals, *variables}
        # Most templates test whether tools is none. Those made only for tool use loop over it regardless.
        self._needs_tools = False
        self._needs_tools = not self.attempt([_QUESTION]) and bool(self.attempt([_QUESTION], []))
        self.takes_strings = self._shows([{"role": "user", "content": _PROBE}])
        self.takes_parts = self._shows([{"role": "user", "content": [{"type": "text", "text": _PROBE}]}])
        self.image_mark = self._find_image_mark()

    def render(
        self, messages: list[Json], tools: list[Json] | None = None, options: Json | None = None, prompt: bool = True
    ) -> str:
        """`prompt`: end with the header of the next answer. The template may change the objects that it is given."""
        require_settable(options or {}, self._reserved)
        fixed = {
            "messages": messages,
            "tools": [] if tools is None and self._needs_tools else tools,
            "add_generation_prompt": prompt,
        }
        try:
            return self._template.render({**(options or {}), **self._variables, **fixed})
        except Exception as error:
            # A template is a program, and what it does not expect can raise any type of error.
            raise TemplateRefusal(
                f"The model's chat template refused the messages: {error}", param="messages"
            ) from None

    def attempt(
        self, messages: list[Json], tools: list[Json] | None = None, options: Json | None = None, prompt: bool = True
    ) -> str:
        """Empty if the template refuses."""
        try:
            return self.render(*copy.deepcopy((messages, tools, options)), prompt)
        except TemplateRefusal:
            return ""

    def _shows(self, messages: list[Json]) -> bool:
        """Whether the probe comes through as text, and not as the printout of a list."""
        text = self.attempt(messages)
        return _PROBE in text and f"'{_PROBE}'" not in text

    def _find_image_mark(self) -> str | None:
        """What it writes for an image, if that is in the image's place and the same for each."""
        text, image = {"type": "text", "text": _PROBE}, {"type": "image"}
        between = self.attempt([{"role": "user", "content": [text, image, text, image, text]}]).split(_PROBE)[1:-1]
        return between[0].strip() or None if self.takes_parts and len(between) == 2 and len(set(between)) == 1 else None


def thinking_options(on: bool) -> Json:
    # Templates disagree on the switch's name.
    return dict.fromkeys(("enable_thinking", "thinking"), on)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's filters, such as map, give iterators.
    return json.dumps(list(value) if isinstance(value, Iterator) else value, ensure_ascii=ensure_ascii, **options)
