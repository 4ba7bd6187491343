"""A request for a response as the chat request that a worker runs."""

import re

from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Json
from inferq_shared.protocol.responses.request import SHARED_WITH_CHAT, AllowedTools, NamedFunction, ResponseRequest

_OWN_NAMES = {"messages": "input", "response_format": "text.format", "max_tokens": "max_output_tokens"}


def chat_request(request: ResponseRequest, items: list[Json]) -> Json:
    """`items` is the whole conversation. Only given fields are passed on, so that the model's defaults apply."""
    if not (messages := _messages(items)) and not request.instructions:
        raise InferqError("input: expected a string, or at least one item", param="input")
    if request.truncation == "auto":
        _allow_truncation(messages)
    if request.instructions:
        messages.insert(0, {"role": "system", "content": [_text(request.instructions)]})
    form = request.text.format
    schema = {"json_schema": {"name": form.name, "schema": form.definition}} if form.type == "json_schema" else {}
    translated = {
        "max_tokens": request.max_output_tokens,
        "stream": request.stream,
        "logprobs": request.wants_logprobs,
        "reasoning_effort": request.reasoning.effort,
        "response_format": form.type != "text" and {"type": form.type, **schema},
        **_tools(request),
    }
    shared = request.model_dump(include=SHARED_WITH_CHAT, exclude_unset=True)
    return {**shared, "messages": messages, **{name: value for name, value in translated.items() if value}}


def in_own_terms(error: InferqError) -> InferqError:
    """An error about the chat request, with the field named as the caller knows it."""
    if not error.param:
        return error
    param = re.sub(r"^(tools\[\d+\])\.function", r"\1", error.param)
    param = _OWN_NAMES.get(re.split(r"[.\[]", param)[0], param)
    message = param + error.message[len(error.param) :] if error.message.startswith(error.param) else error.message
    return InferqError(message, error.code, param)


def _tools(request: ResponseRequest) -> Json:
    functions = [tool.model_dump(exclude={"type"}, exclude_none=True) for tool in request.tools]
    choice = _tool_choice(request.tool_choice) if "tool_choice" in request.model_fields_set else None
    return {"tools": [{"type": "function", "function": function} for function in functions], "tool_choice": choice}


def _tool_choice(given: str | NamedFunction | AllowedTools) -> str | Json:
    if isinstance(given, NamedFunction):
        return {"type": "function", "function": {"name": given.name}}
    if isinstance(given, AllowedTools) and given.mode != "none":
        allowed = {"mode": given.mode, "tools": list(map(_tool_choice, given.tools))}
        return {"type": "allowed_tools", "allowed_tools": allowed}
    return given if isinstance(given, str) else "none"


def _messages(items: list[Json]) -> list[Json]:
    messages: list[Json] = []
    call_ids: set[str] = set()
    for item in items:
        match item:
            case {"type": "function_call_output", "call_id": call_id}:
                if call_id not in call_ids:
                    message = f"input: no function_call with the call_id {call_id!r} comes before its output"
                    raise InferqError(message, param="input")
                messages.append({"role": "tool", "tool_call_id": call_id, "content": _parts(item["output"])})
            case {"type": "function_call", "call_id": call_id}:
                call_ids.add(call_id)
                function = {"name": item["name"], "arguments": item["arguments"]}
                call = {"id": call_id, "type": "function", "function": function}
                _assistant_turn(messages).setdefault("tool_calls", []).append(call)
            case {"type": "reasoning"}:
                if texts := [part["text"] for part in item["content"] or item["summary"]]:
                    _assistant_turn(messages).setdefault("reasoning_content", []).extend(texts)
            case {"role": "assistant"}:
                said = _assistant_turn(messages)["content"]
                said += [_text("\n\n"), *_parts(item["content"])] if said else _parts(item["content"])
            case _:
                messages.append({"role": item["role"], "content": _parts(item["content"])})
    for turn in messages:
        if "reasoning_content" in turn:
            turn["reasoning_content"] = "\n\n".join(turn["reasoning_content"])
    return messages


def _assistant_turn(messages: list[Json]) -> Json:
    """The model's neighbouring items are one message: templates want results right after their calls."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": []})
    return messages[-1]


def _parts(content: str | list[Json]) -> list[Json]:
    if isinstance(content, str):
        return [_text(content)]
    return [_text(part["text"]) if "text" in part else _image(part) for part in content]


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _image(part: Json) -> Json:
    return {"type": "image_url", "image_url": {"url": part["image_url"], "detail": part["detail"]}}


def _allow_truncation(messages: list[Json]) -> None:
    """Instructions and the user's last message stay whole."""
    last_asked = next((message for message in reversed(messages) if message["role"] == "user"), None)
    for message in messages:
        if message["role"] not in ("system", "developer") and message is not last_asked:
            for part in message["content"]:
                part |= {"truncate": True} if part["type"] == "text" else {}
