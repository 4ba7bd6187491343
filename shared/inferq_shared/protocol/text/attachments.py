"""Text and local files as a chat message."""

import base64
import mimetypes
from collections.abc import Sequence
from pathlib import Path

from inferq_shared.errors import InferqError
from inferq_shared.limits import MAX_IMAGE_BYTES, too_large
from inferq_shared.protocol.jobs import Json
from inferq_shared.protocol.kind import Content


def image_part(path: Path, low_detail: bool = False) -> Json:
    """An OpenAI `image_url` content part that holds the file."""
    with path.open("rb") as file:
        data = file.read(MAX_IMAGE_BYTES + 1)
    if len(data) > MAX_IMAGE_BYTES:
        raise too_large(f"image {path}", MAX_IMAGE_BYTES)
    # Only a label: workers tell the format from the bytes.
    media_type = mimetypes.guess_type(path)[0] or "application/octet-stream"
    url = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url, "detail": "low" if low_detail else "auto"}}


def user_message(prompt: Content) -> Json:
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
