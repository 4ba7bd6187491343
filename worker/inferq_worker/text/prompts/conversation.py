"""A chat request's messages and tools, in the shape that the model's template wants."""

import json
from collections.abc import Callable
from contextlib import suppress
from itertools import count, groupby
from typing import Any

from pydantic_core import from_json

from inferq_shared.protocol.jobs import Json
from inferq_shared.protocol.text.messages import Function, Message, TextPart, ToolCall
from inferq_shared.protocol.text.requests import THINKING_SUFFIX, ChatRequest
from inferq_worker.text.discovery.chat_format import ChatFormat
from inferq_worker.text.discovery.template import thinking_options
from inferq_worker.text.formats.calls import HERMES
from inferq_worker.text.formats.notation import TAG
from inferq_worker.text.markers import Markers
from inferq_worker.text.prompts.history import native_calls, spelled_out_calls
from inferq_worker.text.prompts.instructions import add_instruction, place_instructions

_TOOLS_PROMPT = """You can call these functions:
<tools>
{tools}
</tools>

To call one, write:
{example}"""


class Conversation:
    """Every string of the request is escaped first, so that only markers added after that can become tokens."""

    def __init__(
        self,
        request: ChatRequest,
        chat: ChatFormat,
        markers: Markers,
        check_text: Callable[[str], None],
        system_prompt: str | None,
        stand_in: bool,
    ) -> None:
        self._chat = chat
        self._markers = markers
        self._check_text = check_text
        self._image_numbers = count()
        conventions, calls = chat.conventions, None if stand_in else chat.answer.calls
        messages = [self._message(message) for message in request.messages]
        if request.continue_final_message:
            messages[-1]["content"].append(markers.end_mark)
        tools = [] if request.tool_choice == "none" else [self._tool(tool.function) for tool in request.tools]
        if system_prompt and messages[0]["role"] != "system":
            add_instruction(messages, self._escaped(system_prompt))
        shown = conventions.shows_tools and bool(calls or (chat.answer.shipped_calls and not stand_in))
        if tools and not shown:
            listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            add_instruction(messages, _TOOLS_PROMPT.format(tools=listed, example=(calls or HERMES).example))
        messages = native_calls(messages, conventions) if calls else spelled_out_calls(messages)
        self._messages = place_instructions(messages, conventions)
        self.tools = tools if tools and shown else None
        self.options: Json = self._escaped(_options(request))

    @property
    def image_order(self) -> list[int]:
        """The request's images by their place in the prompt, since messages may have moved."""
        return [part for message in self._messages for part in message["content"] if isinstance(part, int)]

    def spelled(self, image_text: str | None) -> list[Json]:
        return [self._chat.conventions.spell(message, image_text) for message in self._messages]

    def _message(self, message: Message) -> Json:
        parts: list[str | int] = []
        for is_text, run in groupby(message.content, lambda part: isinstance(part, TextPart)):
            if is_text:
                # Joined now, so that a marker cannot be smuggled in two halves.
                text = "".join(part.text for part in run if isinstance(part, TextPart))
                parts.append(self._answer_text(text) if message.role == "assistant" else self._escaped(text))
            else:
                parts += [next(self._image_numbers) for _ in run]
        optional = {
            "name": self._name(message.name or ""),
            "reasoning_content": self._escaped(message.reasoning_content),
            "tool_call_id": self._name(message.tool_call_id or ""),
            "tool_calls": list(map(self._call, message.tool_calls)),
        }
        role = "system" if message.role == "developer" else message.role
        return {"role": role, "content": parts, **{name: value for name, value in optional.items() if value}}

    def _answer_text(self, text: str) -> str:
        """Some clients send an answer back with its reasoning in front. Templates look for those tags to cut it."""
        if section := self._chat.answer.reasoning:
            opener, closer = section.opener.strip(), section.closer.strip()
            thought, closed, said = text.lstrip().removeprefix(opener).partition(closer or opener)
            if closed and text.lstrip().startswith(opener) and TAG.fullmatch(closer):
                return f"{opener}{self._escaped(thought)}{closer}{self._escaped(said)}"
        return str(self._escaped(text))

    def _call(self, call: ToolCall) -> Json:
        """The protocol has arguments as JSON text. Templates want the object."""
        arguments = call.function.arguments
        if isinstance(arguments, str):
            # Unlike json.loads, this refuses deep nesting and lone surrogates, which no tokenizer takes.
            with suppress(ValueError):
                arguments = from_json(arguments.strip() or "{}")
        function = {"name": self._name(call.function.name), "arguments": self._escaped(arguments, keys_are_names=True)}
        return {"id": self._name(call.id), "type": "function", "function": function}

    def _tool(self, function: Function) -> Json:
        described = self._escaped({"description": function.description or "", "parameters": function.parameters})
        return {"type": "function", "function": {"name": self._name(function.name), **described}}

    def _name(self, name: str) -> str:
        return self._markers.escape_name(self._escaped(name))

    def _escaped(self, value: Any, keys_are_names: bool = False) -> Any:
        if isinstance(value, str):
            self._check_text(value)
            return self._markers.escape(value)
        if isinstance(value, dict):
            key = self._name if keys_are_names else self._escaped
            return {key(name): self._escaped(item, keys_are_names) for name, item in value.items()}
        return [self._escaped(item, keys_are_names) for item in value] if isinstance(value, list) else value


def _options(request: ChatRequest) -> Json:
    options: Json = {}
    if request.reasoning_effort or (request.model or "").endswith(THINKING_SUFFIX):
        options = thinking_options(request.reasoning_effort != "none")
    if request.reasoning_effort not in (None, "none"):
        options["reasoning_effort"] = request.reasoning_effort
    return options | request.chat_template_kwargs
