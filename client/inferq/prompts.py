"""From what a caller finds convenient to an OpenAI request body."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from inferq.attachments import image_part
from inferq_shared.errors import InferqError
from inferq_shared.jobs import Json
from inferq_shared.requests import Kind

# Text, an image file, several of those as one message, or a whole request body.
Prompt = str | Path | Sequence[str | Path] | Mapping[str, Any]


def request_body(prompt: Prompt, kind: Kind, system: str | None, fields: Json) -> Json:
    """Where a whole body and `fields` name the same field, the body wins."""
    if isinstance(prompt, Mapping):
        body = {**fields, **prompt}
    elif kind in ("chat", "vision"):
        body = {**fields, "messages": [user_message(prompt)]}
    elif isinstance(prompt, str):
        body = {**fields, "prompt": prompt}
    else:
        raise InferqError(f"The prompt of {kind} jobs is a string or a request body.", param="prompt")
    if system is not None:
        if not isinstance(body.get("messages"), list | tuple):
            raise InferqError("system needs a chat with a list of messages.", param="system")
        body["messages"] = [{"role": "system", "content": system}, *body["messages"]]
    return body


def user_message(prompt: str | Path | Sequence[str | Path]) -> Json:
    if isinstance(prompt, str):
        return {"role": "user", "content": prompt}
    return {"role": "user", "content": [_part(item) for item in (prompt if isinstance(prompt, Sequence) else [prompt])]}


def _part(item: object) -> Json:
    if isinstance(item, str):
        return {"type": "text", "text": item}
    if not isinstance(item, Path):
        message = f'A prompt holds strings and paths, not {type(item).__name__}. A whole chat is {{"messages": [...]}}.'
        raise InferqError(message, param="prompt")
    try:
        return image_part(item)
    except OSError as error:
        raise InferqError(f"Cannot read {item}: {error.strerror}.", "invalid_image") from None
