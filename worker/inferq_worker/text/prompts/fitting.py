"""A prompt, and cutting a chat's marked text parts until it fits."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from inferq_shared.errors import InferqError, prompt_too_long
from inferq_shared.protocol.text.messages import ImagePart, TextPart
from inferq_shared.protocol.text.requests import ChatRequest, TextRequest
from inferq_worker.text.picture import Tile


@dataclass
class Prompt:
    tokens: list[int]
    tiles: dict[int, Tile] = field(default_factory=dict)
    # Its last characters, which say whether the template has opened the reasoning or the content.
    ending: str = ""
    truncated: bool = False


def room_to_leave(max_tokens: int | None, context_tokens: int) -> int:
    """The tokens that truncating a prompt leaves for the answer: `max_tokens`, up to a quarter of the context."""
    quarter = context_tokens // 4
    return quarter if max_tokens is None else min(max_tokens, quarter)


def tokens_to_keep(request: TextRequest, context_tokens: int, needed: int, wanted: int) -> int | None:
    """By `truncate_prompt_tokens`. -1 leaves the `wanted` room, as does a number that would not leave `needed`."""
    kept = request.truncate_prompt_tokens
    return kept if kept is None or 0 < kept <= context_tokens - needed else max(1, context_tokens - max(needed, wanted))


def fitted(request: ChatRequest, render: Callable[[ChatRequest], Prompt], most_tokens: int) -> Prompt:
    """Parts with `truncate` are cut to one length, the longest that fits."""
    if not (longest := longest_marked_chars(request)):
        return render(request)

    def cut_to(chars: int) -> Prompt | None:
        try:
            prompt = render(with_parts_cut(request, chars))
        except InferqError as error:
            if error.code != "context_length_exceeded":
                raise
            return None
        return prompt if len(prompt.tokens) <= most_tokens else None

    if whole := cut_to(longest):
        return whole
    chars = bisect.bisect_left(range(longest), True, key=lambda chars: cut_to(chars) is None) - 1
    if chars < 1:
        raise no_room()
    return replace(render(with_parts_cut(request, chars)), truncated=True)


def longest_marked_chars(request: ChatRequest) -> int:
    parts = (part for message in request.messages for part in message.content)
    return max((len(part.text) for part in parts if isinstance(part, TextPart) and part.truncate), default=0)


def no_room() -> InferqError:
    return prompt_too_long("It does so even without the parts to truncate.", "messages")


def with_parts_cut(request: ChatRequest, chars: int) -> ChatRequest:
    def cut(part: TextPart | ImagePart) -> TextPart | ImagePart:
        return (
            part.model_copy(update={"text": part.text[:chars]})
            if isinstance(part, TextPart) and part.truncate
            else part
        )

    messages = [message.model_copy(update={"content": list(map(cut, message.content))}) for message in request.messages]
    return request.model_copy(update={"messages": messages})
