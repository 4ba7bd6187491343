"""Vectors as text: base64 of little-endian float32, which is also how they are stored, or decimal numbers."""

from base64 import b64decode, b64encode

import numpy as np
from numpy.typing import NDArray

Vectors = NDArray[np.float32]
# This many decimal digits identify any float32.
_DIGITS = 9


def to_base64(vector: Vectors) -> str:
    return b64encode(vector.astype("<f4", copy=False).tobytes()).decode()


def from_json(embedding: str | list[float]) -> Vectors:
    if isinstance(embedding, str):
        return np.frombuffer(b64decode(embedding, validate=True), "<f4")
    return np.array(embedding, np.float32)


def to_decimals(vector: Vectors) -> list[float]:
    """Widened as they are, the numbers would print with twice the digits that they hold."""
    wide = vector.astype(np.float64)
    scale = 10 ** (_DIGITS - 1 - np.floor(np.log10(np.abs(wide), out=np.zeros_like(wide), where=wide != 0)))
    numbers: list[float] = (np.rint(wide * scale) / scale).tolist()
    return numbers
