"""Makes a chat's messages safe to hand over: the server gets no URL to fetch, and one system message."""

import base64
import io
import threading
from collections.abc import Collection

from PIL import ExifTags

from inferq_shared.outbound import Network
from inferq_shared.pictures import open_picture
from inferq_shared.protocol.text.messages import ImagePart, ImageUrl, Message, Part, TextPart
from inferq_shared.protocol.text.requests import ChatRequest
from inferq_worker.text.picture import Picture
from inferq_worker.text.prompts.images import read_pictures

# OpenAI's size for `detail: low`.
_LOW_DETAIL_PX = 512
_decoding = threading.Lock()


def prepare_messages(request: ChatRequest, system_prompt: str | None, networks: Collection[Network]) -> ChatRequest:
    urls = iter([data_url(p) for p in read_pictures([part.image_url for part in request.images], networks)])

    def inlined(part: Part) -> Part:
        return ImagePart(type="image_url", image_url=ImageUrl(url=next(urls))) if isinstance(part, ImagePart) else part

    messages = [
        message.model_copy(update={"content": list(map(inlined, message.content))}) for message in request.messages
    ]
    return request.model_copy(update={"messages": _with_one_system_message(messages, system_prompt)})


def data_url(picture: Picture) -> str:
    """Servers read few formats, have no limit on pixels, and differ on orientation and transparency."""
    with _decoding:
        pixels, original = picture.pixels(), open_picture(io.BytesIO(picture.data))
        if picture.low_detail:
            pixels.thumbnail((_LOW_DETAIL_PX, _LOW_DETAIL_PX))
        plain = original.mode == "RGB" and not original.has_transparency_data and original.size == pixels.size
        upright = original.getexif().get(ExifTags.Base.Orientation, 1) == 1
        data, form = picture.data, original.format
        if not (plain and upright and form in ("JPEG", "PNG")):
            pixels.save(file := io.BytesIO(), form := "JPEG", quality=95, subsampling=0)
            data = file.getvalue()
    return f"data:image/{str(form).lower()};base64,{base64.b64encode(data).decode()}"


def _with_one_system_message(messages: list[Message], default: str | None) -> list[Message]:
    """Many templates drop or refuse a second one."""
    turns = [message for message in messages if message.role not in ("system", "developer")]
    instructions = [message.content for message in messages if message.role in ("system", "developer")]
    if default and messages[0].role not in ("system", "developer"):
        instructions.insert(0, [TextPart(type="text", text=default)])
    parts = [part for content in instructions for part in (TextPart(type="text", text="\n\n"), *content)][1:]
    return [Message.model_construct(role="system", content=parts), *turns] if instructions else turns
