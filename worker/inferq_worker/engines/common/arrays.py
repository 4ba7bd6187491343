"""Memory for the large arrays that the CPU's kernels stream through."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_LINE_BYTES = 64


def aligned(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Unfilled, and starting on a cache line. numpy, unlike torch, asks Linux for huge pages."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _LINE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % _LINE_BYTES :][:size].view(dtype).reshape(shape)
