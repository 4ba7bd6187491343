"""Local files as parts of a chat message."""

import base64
import mimetypes
from pathlib import Path
from typing import Any

from inferq_shared.limits import MAX_IMAGE_BYTES, too_large


def image_part(path: Path, low_detail: bool = False) -> dict[str, Any]:
    """An OpenAI `image_url` content part that holds the file."""
    with path.open("rb") as file:
        data = file.read(MAX_IMAGE_BYTES + 1)
    if len(data) > MAX_IMAGE_BYTES:
        raise too_large(f"image {path}", MAX_IMAGE_BYTES)
    # Only a label: workers tell the format from the bytes.
    media_type = mimetypes.guess_type(path)[0] or "application/octet-stream"
    url = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url, "detail": "low" if low_detail else "auto"}}
