"""The shape in which a template wants its messages."""

import itertools
import json
from dataclasses import dataclass
from typing import Any, Literal

from inferq_shared.protocol.jobs import Json

# Where reasoning goes, for a template that reads it from a part of the content and not from a key.
THINKING_PART = "content"


@dataclass(frozen=True)
class Conventions:
    content_as_parts: bool = False
    # The key under which it reads an earlier turn's reasoning.
    reasoning_key: str = "reasoning_content"
    # It refuses an assistant's turn that has none.
    needs_reasoning: bool = False
    # It shows a first system message if the last message has one of these roles. A tool's counts as the assistant's.
    system_shown_until: frozenset[str] = frozenset()
    takes_later_system: bool = False
    shows_tools: bool = False
    arguments_as_text: bool = False
    # It writes calls only if the content is null.
    null_content: bool = False
    # Mistral's ids are nine letters and digits. Kimi's hold the function's name.
    ids: Literal["given", "short", "named"] = "given"
    # Whether a turn may hold several calls, and which of content and reasoning it may hold beside them.
    several_calls: bool = True
    beside_calls: Literal["both", "reasoning", "neither"] = "both"

    def spell(self, message: Json, image_text: str | None = None) -> Json:
        """Until here, content is a list of texts and of images' numbers, and reasoning is `reasoning_content`.

        An image becomes `image_text`, or if that is None is left for the template to place.
        """
        spelled = {key: value for key, value in message.items() if key != "reasoning_content"}
        parts = _parts(message["content"], image_text)
        reasoning = message.get("reasoning_content", "")
        if reasoning and self.reasoning_key == THINKING_PART:
            parts.insert(0, {"type": "thinking", "thinking": reasoning})
        elif reasoning or (self.needs_reasoning and message["role"] == "assistant"):
            spelled[self.reasoning_key] = reasoning
        if self.content_as_parts or any(part["type"] != "text" for part in parts):
            spelled["content"] = parts
        else:
            spelled["content"] = "".join(part["text"] for part in parts)
        if "tool_calls" in message:
            spelled["content"] = spelled["content"] or (None if self.null_content else spelled["content"])
            spelled["tool_calls"] = [
                {**call, "function": self._function(call["function"])} for call in message["tool_calls"]
            ]
        return spelled

    def _function(self, function: Json) -> Json:
        if self.arguments_as_text and not isinstance(function["arguments"], str):
            return {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}
        return function


def _parts(content: list[str | int], image_text: str | None) -> list[Json]:
    parts: list[Json] = []
    pieces: list[Any] = [piece if isinstance(piece, str) else image_text for piece in content]
    for is_text, run in itertools.groupby(pieces, lambda piece: piece is not None):
        items = list(run)
        parts += [{"type": "text", "text": "".join(items)}] if is_text else [{"type": "image"} for _ in items]
    return parts
