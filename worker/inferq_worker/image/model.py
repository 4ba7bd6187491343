"""The seam between inferq and an image model's library."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Family:
    """What a kind of model can draw, and its values for the fields that a request leaves out."""

    size: str
    steps: int
    guidance: float
    sampler: str
    # Both sides of an image are a multiple of this.
    grid_px: int
    # The model takes `guidance` as an input. It runs no second pass, and so reads no negative prompt.
    embeds_guidance: bool = False


@dataclass(frozen=True)
class Drawing:
    """A checked request with nothing left out. Its images have the seeds `seed`, `seed + 1` and so on."""

    prompt: str
    negative_prompt: str
    width: int
    height: int
    steps: int
    guidance: float
    sampler: str
    seed: int
    count: int
    as_urls: bool


@dataclass(frozen=True)
class Progress:
    """`step` counts from 1, and `image` from 0."""

    step: int
    steps: int
    image: int


class ImageModel(Protocol):
    device: str
    family: Family
    samplers: Sequence[str]

    def revive(self) -> None:
        """Load the model again if it was lost to a crash or to an abandoned drawing."""

    def draw(self, drawing: Drawing) -> Generator[Progress | list[bytes] | None, None, None]:
        """Yields each step, None several times a second in between, and last the PNGs. Raises InferqError.

        Closing the generator before the PNGs stops the work.
        """
