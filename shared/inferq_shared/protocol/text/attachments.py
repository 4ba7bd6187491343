"""Text and local files as a chat message. Pillow is imported on use, since most prompts hold no picture."""

import base64
import io
import mimetypes
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from inferq_shared.errors import InferqError
from inferq_shared.limits import MAX_IMAGE_BYTES, MAX_IMAGES, too_large
from inferq_shared.protocol.jobs import Json
from inferq_shared.protocol.kind import Content

if TYPE_CHECKING:
    from PIL.Image import Image


_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_SUBFILE_TYPE = 254
# The bits of a TIFF's subfile type that mark a thumbnail or a mask.
_NOT_A_PAGE = 0b101
# One picture at a time keeps threads within the budget, and guards Pillow's global limit.
_decoding = threading.Lock()


def user_message(prompt: Content) -> Json:
    if isinstance(prompt, str):
        return {"role": "user", "content": prompt}
    items = prompt if isinstance(prompt, Sequence) else [prompt]
    return {"role": "user", "content": [part for item in items for part in _parts(item)]}


def url_part(url: str, low_detail: bool = False) -> Json:
    """An OpenAI `image_url` content part."""
    return {"type": "image_url", "image_url": {"url": url, "detail": "low" if low_detail else "auto"}}


def image_parts(path: Path, low_detail: bool = False) -> list[Json]:
    """A part for each of the file's pages."""
    if len(pages := frames(path)) > MAX_IMAGES:
        raise InferqError(f"{path} has {len(pages)} pages, and a request holds {MAX_IMAGES} images.", "too_large")
    return [image_part(path, low_detail, frame) for frame in pages]


def image_part(path: Path, low_detail: bool = False, frame: int | None = None) -> Json:
    """A part that holds one of the file's `frames`. A whole file goes as it is, unless it is too large."""
    with path.open("rb") as file:
        data = file.read(MAX_IMAGE_BYTES + 1) if frame is None else b""
    # Only a label: workers tell the format from the bytes.
    media_type = mimetypes.guess_type(path)[0] or "application/octet-stream"
    if frame is not None or len(data) > MAX_IMAGE_BYTES:
        data, media_type = _encoded(path, frame)
    return url_part(f"data:{media_type};base64,{base64.b64encode(data).decode()}", low_detail)


def frames(path: Path) -> list[int | None]:
    """The frames that are a TIFF's pages. A file of one picture gives [None]."""
    # A pipe can be read only once.
    if path.is_fifo():
        return [None]
    with path.open("rb") as file:
        if file.read(4) not in _TIFF_MAGIC:
            return [None]
    pages: list[int | None] = []
    with _opened(path) as image:
        for frame in range(image.n_frames):
            image.seek(frame)
            if not image.tag_v2.get(_SUBFILE_TYPE, 0) & _NOT_A_PAGE:
                pages.append(frame)
    return [None] if pages in ([], [0]) else pages


def _parts(item: object) -> list[Json]:
    if isinstance(item, str):
        return [{"type": "text", "text": item}]
    if not isinstance(item, Path):
        message = f'A prompt holds strings and paths, not {type(item).__name__}. A whole chat is {{"messages": [...]}}.'
        raise InferqError(message, param="prompt")
    try:
        return image_parts(item)
    except OSError as error:
        raise InferqError(f"Cannot read {item}: {error.strerror}.", "invalid_image") from None


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from PIL import Image, UnidentifiedImageError

    from inferq_shared.pictures import open_picture

    with _decoding, path.open("rb") as file:
        # Pillow refuses a phone's largest photos by their pixels. MAX_DECODING_BYTES takes the place of its limit.
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield open_picture(file)
        except InferqError:
            raise
        except Exception as error:
            # Pillow's decoders report a damaged file by many types of error.
            reason = "its format is not known" if isinstance(error, UnidentifiedImageError) else error
            if path.stat().st_size > MAX_IMAGE_BYTES:
                large = too_large(f"image {path}", MAX_IMAGE_BYTES)
                raise InferqError(f"{large} It cannot be reduced: {reason}.", large.code) from None
            raise InferqError(f"The image {path} is damaged: {reason}.", "invalid_image") from None
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def _encoded(path: Path, frame: int | None) -> tuple[bytes, str]:
    """An upright picture within the limits, and its media type."""
    from inferq_shared.pictures import decode

    with _opened(path) as image:
        if frame:
            image.seek(frame)
        small = decode(image, f"the image {path}")
        image.close()
        # A page may be small print, so it stays lossless if it fits.
        if frame is not None and len(data := _saved(small, "PNG", compress_level=3)) <= MAX_IMAGE_BYTES:
            return data, "image/png"
        return _saved(small, "JPEG", quality=90), "image/jpeg"


def _saved(image: "Image", form: str, **options: int) -> bytes:
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()
