"""Text and local files as a chat message. Pillow is imported on use, since most prompts hold no picture."""

import base64
import io
import math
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

# What a picture is reduced to, if its file is too large to send.
MAX_REDUCED_PIXELS = 16_000_000
# A picture that would take more than this to decode is refused.
MAX_DECODING_BYTES = 2**30

# Pillow reads many more, one of them by running Ghostscript.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_SUBFILE_TYPE, _BITS_PER_SAMPLE, _ORIENTATION, _ROWS_PER_STRIP, _STRIP_BYTES = 254, 258, 274, 278, 279
# The bits of a TIFF's subfile type that mark a thumbnail or a mask.
_NOT_A_PAGE = 0b101
# These decoders hold the pixels in buffers of their own as well.
_COPIES = {"WEBP": 4, "AVIF": 3, "HEIF": 3}
_BAND_PIXELS = 2_000_000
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


def to_rgb(image: "Image") -> "Image":
    """With transparent areas white."""
    import numpy as np
    from PIL import Image

    if image.mode.startswith("I"):
        # `convert` would clip 16-bit grey to white.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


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
    from pillow_heif import register_heif_opener

    register_heif_opener()
    with _decoding, path.open("rb") as file:
        # Pillow refuses a phone's largest photos by their pixels. MAX_DECODING_BYTES takes the place of its limit.
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield Image.open(file, formats=_FORMATS)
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
    with _opened(path) as image:
        if frame:
            image.seek(frame)
        # A JPEG can be decoded at a half, a quarter or an eighth of its size. Other formats ignore this.
        scale = 2 ** math.ceil(math.log2(_reduction(image.size)))
        image.draft(None, (max(1, image.width // scale), max(1, image.height // scale)))
        if (needed := _decoding_bytes(image)) > MAX_DECODING_BYTES:
            raise InferqError(
                f"Reducing the image {path} would take {needed // 2**20:,} MB of memory, and the limit is "
                f"{MAX_DECODING_BYTES // 2**20:,} MB. Save it smaller, or as a baseline JPEG.",
                "too_large",
            )
        small = _reduced(image)
        image.close()
        # A page may be small print, so it stays lossless if it fits.
        if frame is not None and len(data := _saved(small, "PNG", compress_level=3)) <= MAX_IMAGE_BYTES:
            return data, "image/png"
        return _saved(small, "JPEG", quality=90), "image/jpeg"


def _reduction(size: tuple[int, int]) -> int:
    """The least whole factor that brings this size within MAX_REDUCED_PIXELS."""
    factor = 1
    while math.ceil(size[0] / factor) * math.ceil(size[1] / factor) > MAX_REDUCED_PIXELS:
        factor += 1
    return factor


def _decoding_bytes(image: Any) -> int:
    pixel_bytes = 1 if image.mode in ("1", "L", "P") else 2 if image.mode.startswith("I;16") else 4
    needed: int = image.width * image.height * pixel_bytes * _COPIES.get(image.format, 1)
    if image.format in ("JPEG", "MPO") and image.info.get("progressive"):
        # It keeps two bytes for each coefficient of the full size, whatever the draft.
        samples = [across * down for _, across, down, _ in image.layer]
        needed += 2 * image.width * image.height * image.decoderconfig[0] ** 2 * sum(samples) // max(samples)
    if image.format == "TIFF":
        # Pillow turns it upright by copying it, and libtiff maps the strips and unpacks a whole one at once.
        needed *= 1 if image.tag_v2.get(_ORIENTATION, 1) == 1 else 2
        if image.info.get("compression") != "raw" and _ROWS_PER_STRIP in image.tag_v2:
            rows = min(image.tag_v2[_ROWS_PER_STRIP], image.height)
            needed += rows * image.width * sum(image.tag_v2.get(_BITS_PER_SAMPLE, (1,))) // 8
            needed += sum(image.tag_v2.get(_STRIP_BYTES, ()))
    return needed


def _reduced(image: "Image") -> "Image":
    """It works in bands, since a conversion of the whole picture would double its memory."""
    from PIL import Image, ImageOps

    image.load()
    factor = _reduction(image.size)
    small = Image.new("RGB", (math.ceil(image.width / factor), math.ceil(image.height / factor)))
    rows = factor * max(1, _BAND_PIXELS // (image.width * factor))
    for top in range(0, image.height, rows):
        band = image.crop((0, top, image.width, min(top + rows, image.height)))
        small.paste(to_rgb(band).reduce(factor), (0, top // factor))
    small.getexif()[_ORIENTATION] = image.getexif().get(_ORIENTATION, 1)
    ImageOps.exif_transpose(small, in_place=True)
    return small


def _saved(image: "Image", form: str, **options: int) -> bytes:
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()
