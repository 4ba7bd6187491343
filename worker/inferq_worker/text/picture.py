"""An image in a prompt."""

import hashlib
import io
from dataclasses import dataclass
from functools import cached_property

from PIL import Image, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from inferq_shared.errors import InferqError
from inferq_shared.limits import MAX_IMAGE_PIXELS, MAX_JPEG_PIXELS
from inferq_shared.pictures import FORMATS, decode, open_picture
from inferq_shared.protocol.jobs import DEFAULT_OWNER

# Pillow's own limit would refuse a phone's largest photos.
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
        try:
            image = open_picture(io.BytesIO(self.data))
            if image.width * image.height > (MAX_JPEG_PIXELS if isinstance(image, JpegImageFile) else MAX_IMAGE_PIXELS):
                raise Image.DecompressionBombError
            return decode(image)
        except InferqError:
            raise
        except Image.DecompressionBombError:
            message = f"The image has more than {MAX_IMAGE_PIXELS:,} pixels, or for a JPEG {MAX_JPEG_PIXELS:,}."
            raise InferqError(message, "invalid_image") from None
        except UnidentifiedImageError:
            raise InferqError(f"The image is not one of: {', '.join(FORMATS)}.", "invalid_image") from None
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
