"""An image in a prompt."""

import hashlib
import io
import itertools
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pi_heif
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from inferq_shared.errors import InferqError
from inferq_shared.limits import MAX_IMAGE_PIXELS, MAX_JPEG_PIXELS, MAX_KEPT_PIXELS
from inferq_shared.protocol.jobs import DEFAULT_OWNER

# Pillow reads many more, one of them by running Ghostscript.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
_BAND_PIXELS = 2**20

pi_heif.register_heif_opener()
Image.MAX_IMAGE_PIXELS = MAX_JPEG_PIXELS


@dataclass(frozen=True)
class Picture:
    """Kept as its file's bytes: the pixels of a hundred waiting photographs would take gigabytes."""

    data: bytes
    # One small tile, instead of as many as the model would choose.
    low_detail: bool = False
    # Owners share no cache: how soon an answer came would tell one what another has sent.
    owner: str = DEFAULT_OWNER

    @cached_property
    def key(self) -> bytes:
        return hashlib.sha256(self.data).digest() + bytes([self.low_detail]) + self.owner.encode()

    def pixels(self) -> Image.Image:
        """Upright RGB, with transparent areas white, reduced to at most MAX_KEPT_PIXELS."""
        try:
            image = Image.open(io.BytesIO(self.data), formats=_FORMATS)
            # A baseline JPEG is decoded straight to a smaller size. A progressive one is held whole meanwhile.
            baseline = isinstance(image, JpegImageFile) and not image.info.get("progressive")
            if image.width * image.height > (MAX_JPEG_PIXELS if baseline else MAX_IMAGE_PIXELS):
                raise Image.DecompressionBombError
            if baseline:
                factor = _reduction(image)
                image.draft(None, (max(1, image.width // factor), max(1, image.height // factor)))
            small = _reduced_rgb(image)
            small.getexif()[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
            ImageOps.exif_transpose(small, in_place=True)
            return small
        except Image.DecompressionBombError:
            message = (
                f"The image has more than {MAX_IMAGE_PIXELS:,} pixels, or for a baseline JPEG {MAX_JPEG_PIXELS:,}."
            )
            raise InferqError(message, "invalid_image") from None
        except UnidentifiedImageError:
            raise InferqError(f"The image is not one of: {', '.join(_FORMATS)}.", "invalid_image") from None
        except Exception as error:
            # Pillow's decoders report a damaged file by many types of error.
            raise InferqError(f"The image is damaged: {error}", "invalid_image") from None


@dataclass(frozen=True)
class Tile:
    """A run of a prompt's positions that holds part of a picture's embedding."""

    picture: Picture
    # Its place among the picture's tiles.
    index: int
    length: int

    @cached_property
    def token(self) -> int:
        """The negative token that fills the run. It depends only on content, so prefixes match as for text."""
        digest = hashlib.sha256(self.picture.key + str(self.index).encode()).digest()
        return -1 - (int.from_bytes(digest[:8]) >> 1)


def flatten(layout: list[int | Tile]) -> tuple[list[int], dict[int, Tile]]:
    """A layout's tokens, and the tile that each negative one stands for."""
    runs = ([item.token] * item.length if isinstance(item, Tile) else [item] for item in layout)
    return [token for run in runs for token in run], {item.token: item for item in layout if isinstance(item, Tile)}


def _reduction(image: Image.Image) -> int:
    return math.ceil(math.sqrt(image.width * image.height / MAX_KEPT_PIXELS))


def _reduced_rgb(image: Image.Image) -> Image.Image:
    """Converted a band at a time, since each conversion of the whole would take as much memory as it does."""
    image.load()
    factor = _reduction(image)
    small = Image.new("RGB", (-(-image.width // factor), -(-image.height // factor)))
    width = min(image.width, _BAND_PIXELS // factor * factor)
    height = max(1, _BAND_PIXELS // width // factor) * factor
    for top, left in itertools.product(range(0, image.height, height), range(0, image.width, width)):
        band = image.crop((left, top, min(left + width, image.width), min(top + height, image.height)))
        small.paste(_to_rgb(band).reduce(factor), (left // factor, top // factor))
    return small


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        # `convert` would clip 16-bit grey to white.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
