"""From an image part of a request to its place in a prompt."""

import base64
import binascii
import threading
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from urllib.parse import unquote

from cachetools import LRUCache

from inferq_shared import outbound
from inferq_shared.errors import InferqError
from inferq_shared.limits import MAX_FETCH_S, MAX_FETCHED_BYTES, MAX_IMAGE_BYTES, too_large
from inferq_shared.protocol.jobs import DEFAULT_OWNER
from inferq_shared.protocol.text.messages import ImageUrl
from inferq_worker.text.model import Vision
from inferq_worker.text.picture import Picture, Tile

_NO_PICTURE = Picture(b"")


class ImageReader:
    def __init__(self, vision: Vision, allowed_networks: Collection[outbound.Network]) -> None:
        self._vision = vision
        self._allowed_networks = allowed_networks
        self._layouts: LRUCache[bytes, list[int | Tile]] = LRUCache(1024)
        # One picture is decoded at a time, which bounds memory and does each only once.
        self._decoding = threading.Lock()

    def layouts(self, images: Sequence[ImageUrl], owner: str) -> list[list[int | Tile]]:
        return [self._layout(picture) for picture in read_pictures(images, self._allowed_networks, owner)]

    def _layout(self, picture: Picture) -> list[int | Tile]:
        with self._decoding:
            if picture.key not in self._layouts:
                self._layouts[picture.key] = _of(_NO_PICTURE, self._vision.layout(picture))
            return _of(picture, self._layouts[picture.key])


def read_pictures(
    images: Sequence[ImageUrl], allowed_networks: Collection[outbound.Network], owner: str = DEFAULT_OWNER
) -> Iterator[Picture]:
    fetched = _fetch(list({image.url for image in images if image.url[:5].lower() != "data:"}), allowed_networks)
    for image in images:
        yield Picture(fetched[image.url] if image.url in fetched else _decode(image.url), image.detail == "low", owner)


def _fetch(urls: list[str], allowed_networks: Collection[outbound.Network]) -> dict[str, bytes]:
    if not urls:
        return {}
    try:
        files = outbound.download(urls, allowed_networks, MAX_IMAGE_BYTES, MAX_FETCHED_BYTES, MAX_FETCH_S)
    except InferqError as error:
        raise InferqError(f"An image could not be fetched: {error}.", "invalid_image_url") from None
    return dict(zip(urls, files, strict=True))


def _decode(data_url: str) -> bytes:
    header, _, encoded = data_url.partition(",")
    try:
        if not header.lower().endswith(";base64"):
            raise ValueError
        # The URL-safe alphabet, line breaks and missing padding are all common.
        data = base64.urlsafe_b64decode(unquote(encoded) + "==")
    except (binascii.Error, ValueError):
        raise InferqError("Expected a data URL of the form data:image/png;base64,…", "invalid_image_url") from None
    if len(data) > MAX_IMAGE_BYTES:
        raise too_large("image", MAX_IMAGE_BYTES)
    return data


def _of(picture: Picture, layout: list[int | Tile]) -> list[int | Tile]:
    """The same layout with its tiles pointing at `picture`, so that the cache holds no image's bytes."""
    return [replace(item, picture=picture) if isinstance(item, Tile) else item for item in layout]
