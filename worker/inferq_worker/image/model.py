"""The seam between inferq and an image model's library."""

from typing import Protocol


class ImageModel(Protocol):
    device: str
