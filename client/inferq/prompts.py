"""From what a caller finds convenient to an OpenAI request body."""

from collections.abc import Mapping
from typing import Any

from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Json, Kind
from inferq_shared.protocol.kind import Content
from inferq_shared.protocol.kinds import kind_named

# A mapping is a whole request body.
Prompt = Content | Mapping[str, Any]


def request_body(prompt: Prompt, kind: Kind, system: str | None, fields: Json) -> Json:
    """Where a whole body and `fields` name the same field, the body wins."""
    body = {**fields, **(prompt if isinstance(prompt, Mapping) else kind_named(kind).request_for(prompt))}
    if system is not None:
        if not isinstance(body.get("messages"), list | tuple):
            raise InferqError("system needs a chat with a list of messages.", param="system")
        body["messages"] = [{"role": "system", "content": system}, *body["messages"]]
    return body
