"""Decodes a picture within a memory budget, for workers and for clients that must send a smaller one."""

import math
from typing import IO, Any

import numpy as np
import pi_heif
from PIL import Image, ImageOps

from inferq_shared.errors import InferqError
from inferq_shared.limits import MAX_DECODING_BYTES, MAX_REDUCED_PIXELS

_BITS_PER_SAMPLE, _ORIENTATION, _ROWS_PER_STRIP, _STRIP_BYTES = 258, 274, 278, 279
# Pillow reads many more, one of them by running Ghostscript.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
# These decoders hold the pixels in buffers of their own as well.
_COPIES = {"WEBP": 4, "AVIF": 3, "HEIF": 3}
_BAND_PIXELS = 2_000_000


def open_picture(file: IO[bytes]) -> Image.Image:
    pi_heif.register_heif_opener()
    return Image.open(file, formats=FORMATS)


def decode(image: Image.Image, name: str = "the image") -> Image.Image:
    """Upright RGB, with transparent areas white, of at most MAX_REDUCED_PIXELS."""
    # A JPEG can be decoded at a half, a quarter or an eighth of its size.
    if (scale := 2 ** math.ceil(math.log2(_reduction(image.size)))) > 1:
        image.draft(None, (max(1, image.width // scale), max(1, image.height // scale)))
    if (needed := _decoding_bytes(image)) > MAX_DECODING_BYTES:
        raise InferqError(
            f"Reducing {name} would take {needed // 2**20:,} MB of memory, and the limit is "
            f"{MAX_DECODING_BYTES // 2**20:,} MB. Save it smaller, or as a baseline JPEG.",
            "too_large",
        )
    return _reduced(image)


def _to_rgb(image: Image.Image) -> Image.Image:
    """With transparent areas white."""
    if image.mode.startswith("I"):
        # `convert` would clip 16-bit grey to white.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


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
        needed += 2 * image.width * image.height * (image.decoderconfig or [1])[0] ** 2 * sum(samples) // max(samples)
    if image.format == "TIFF":
        # Pillow turns it upright by copying it, and libtiff maps the strips and unpacks a whole one at once.
        needed *= 1 if image.tag_v2.get(_ORIENTATION, 1) == 1 else 2
        if image.info.get("compression") != "raw" and _ROWS_PER_STRIP in image.tag_v2:
            rows = min(image.tag_v2[_ROWS_PER_STRIP], image.height)
            needed += rows * image.width * sum(image.tag_v2.get(_BITS_PER_SAMPLE, (1,))) // 8
            needed += sum(image.tag_v2.get(_STRIP_BYTES, ()))
    return needed


def _reduced(image: Image.Image) -> Image.Image:
    """It works in bands, since a conversion of the whole picture would double its memory."""
    image.load()
    factor = _reduction(image.size)
    small = Image.new("RGB", (math.ceil(image.width / factor), math.ceil(image.height / factor)))
    rows = factor * max(1, _BAND_PIXELS // (image.width * factor))
    for top in range(0, image.height, rows):
        band = image.crop((0, top, image.width, min(top + rows, image.height)))
        small.paste(_to_rgb(band).reduce(factor), (0, top // factor))
    small.getexif()[_ORIENTATION] = image.getexif().get(_ORIENTATION, 1)
    ImageOps.exif_transpose(small, in_place=True)
    return small
