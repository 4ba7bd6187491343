"""A chat request's messages and tools, in the shape that the model's template wants."""

import hashlib
import itertools
import json
from collections import defaultdict, deque
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from inferq_shared.protocol.jobs import Json
from inferq_shared.protocol.text.messages import Function, Message, TextPart, ToolCall
from inferq_shared.protocol.text.requests import THINKING_SUFFIX, ChatRequest
from inferq_worker.text.prompts.template import ChatTemplate

_TOOLS_PROMPT = """You can call these functions:
<tools>
{tools}
</tools>

To call one, write:
<tool_call>
{{"name": "the function's name", "arguments": {{its arguments as JSON}}}}
</tool_call>"""
# Content is a list of these and of strings until the last step.
_IMAGE = {"type": "image"}


def to_conversation(
    request: ChatRequest, template: ChatTemplate, system_prompt: str | None, image_text: str | None
) -> tuple[list[Json], list[Json] | None]:
    """Messages and tools. An image becomes `image_text`, or if that is None is left for the template to place."""
    short_ids = bool(template.tool_format and template.tool_format.short_ids)
    messages = [_message(message, short_ids, image_text) for message in request.messages]
    tools = [] if request.tool_choice == "none" else [_tool(tool.function) for tool in request.tools]
    if system_prompt and messages[0]["role"] != "system":
        _instruct(messages, template, system_prompt)
    if not template.tool_format:
        messages = _spell_out_calls(messages)
        if tools:
            listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            _instruct(messages, template, _TOOLS_PROMPT.format(tools=listed))
        tools = []
    elif template.tool_format.one_call_a_turn:
        messages = _separate_calls(messages)
    for message in messages:
        parts = message["content"]
        if _IMAGE in parts or (template.takes_parts and not template.takes_strings):
            message["content"] = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
        else:
            message["content"] = "".join(parts)
    return messages, tools or None


def template_options(request: ChatRequest) -> Json:
    options: Json = {}
    if request.reasoning_effort or (request.model or "").endswith(THINKING_SUFFIX):
        # Templates disagree on the switch's name.
        options = dict.fromkeys(("enable_thinking", "thinking"), request.reasoning_effort != "none")
    if request.reasoning_effort not in (None, "none"):
        options["reasoning_effort"] = request.reasoning_effort
    return options | request.chat_template_kwargs


def _message(message: Message, short_ids: bool, image_text: str | None) -> Json:
    def call_id(given: str) -> str:
        return hashlib.sha256(given.encode()).hexdigest()[:9] if short_ids else given

    parts: list[Any] = []
    pieces = (part.text if isinstance(part, TextPart) else image_text or _IMAGE for part in message.content)
    for is_text, run in itertools.groupby(pieces, lambda piece: isinstance(piece, str)):
        items = list(run)
        # Joined now, so that a control token's spelling cannot be smuggled in two halves.
        parts += ["".join(map(str, items))] if is_text else items
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning_content,
        "tool_call_id": message.tool_call_id and call_id(message.tool_call_id),
        "tool_calls": [{"id": call_id(c.id), "type": "function", "function": _call(c)} for c in message.tool_calls],
    }
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": parts, **{name: value for name, value in optional.items() if value}}


def _call(call: ToolCall) -> Json:
    """The protocol has arguments as JSON text. Templates want the object."""
    arguments = call.function.arguments
    if isinstance(arguments, str):
        # Unlike json.loads, this refuses deep nesting and lone surrogates, which no tokenizer takes.
        with suppress(ValueError):
            arguments = from_json(arguments.strip() or "{}")
    return {"name": call.function.name, "arguments": arguments}


def _tool(function: Function) -> Json:
    described = {"name": function.name, "description": function.description or "", "parameters": function.parameters}
    return {"type": "function", "function": described}


def _instruct(messages: list[Json], template: ChatTemplate, text: str) -> None:
    if messages[0]["role"] == "system":
        messages[0]["content"].append(f"\n\n{text}")
    elif template.takes_system:
        messages.insert(0, {"role": "system", "content": [text]})
    else:
        messages[0]["content"].insert(0, f"{text}\n\n")


def _separate_calls(messages: list[Json]) -> list[Json]:
    """Each call gets a turn of its own, followed by its result: such templates show no ids to pair them by."""
    separate: list[Json] = []
    rest = deque(messages)
    while rest:
        message = rest.popleft()
        results: defaultdict[str, list[Json]] = defaultdict(list)
        while "tool_calls" in message and rest and rest[0]["role"] == "tool":
            results[rest[0].get("tool_call_id", "")].append(rest[0])
            rest.popleft()
        for n, call in enumerate(message.get("tool_calls", ())):
            separate.append({**(message if n == 0 else {"role": "assistant", "content": []}), "tool_calls": [call]})
            separate += results.pop(call["id"], ())
        separate += itertools.chain(*results.values()) if "tool_calls" in message else [message]
    return separate


def _spell_out_calls(messages: list[Json]) -> list[Json]:
    """For a template that knows no tools, calls and their results become text in the Hermes format."""
    plain: list[Json] = []
    after_result = False
    for message in messages:
        parts = message["content"]
        for call in message.pop("tool_calls", ()):
            parts += [
                "\n" if any(parts) else "",
                f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>",
            ]
        is_result = message["role"] == "tool"
        if is_result:
            message = {"role": "user", "content": ["<tool_response>\n", *parts, "\n</tool_response>"]}
        # Many templates insist that turns alternate.
        if after_result and message["role"] == "user":
            plain[-1]["content"] += ["\n", *message["content"]]
        else:
            plain.append(message)
        after_result = is_result
    return plain
