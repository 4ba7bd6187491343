"""Which of a slot's cells each of a step's rows attends to."""

from typing import NamedTuple

import numpy as np

from inferq_worker.engines.common.cells import Indices

# A long chunk is cut up, so that its early queries do not score, and then mask, its late keys.
_MAX_CAUSAL_QUERIES = 128


class Span(NamedTuple):
    """One feed: its slot's cells, whose last `length` belong to the step's rows from `row` on."""

    cells: Indices
    row: int
    length: int
    # The ranges of its own rows, counted from 0, that each hold a tile of a picture.
    tiles: tuple[tuple[int, int], ...] = ()


class Mask(NamedTuple):
    """How a layer departs from causal attention."""

    window: int | None = None
    # A tile's rows see the whole tile.
    two_way: bool = False


class Part(NamedTuple):
    rows: Indices
    cells: Indices
    # Each row sees cells[start:end].
    starts: Indices
    ends: Indices

    @classmethod
    def unmasked(cls, rows: Indices, cells: Indices) -> "Part":
        return cls(rows, cells, np.zeros_like(rows), np.full_like(rows, len(cells)))


def visible(span: Span, mask: Mask) -> tuple[Indices, Indices]:
    """Where each row's range of the span's cells starts and ends."""
    past = len(span.cells) - span.length
    ends = np.arange(past + 1, len(span.cells) + 1)
    starts = np.maximum(ends - mask.window, 0) if mask.window else np.zeros(span.length, np.int64)
    for first, last in span.tiles if mask.two_way else ():
        ends[first:last] = past + last
    return starts, ends


def own_parts(spans: list[Span], mask: Mask) -> list[Part]:
    parts = []
    for span in spans:
        starts, ends = visible(span, mask)
        for first in range(0, span.length, _MAX_CAUSAL_QUERIES):
            last = min(first + _MAX_CAUSAL_QUERIES, span.length)
            rows, skipped = np.arange(span.row + first, span.row + last), starts[first]
            cells = span.cells[skipped : ends[last - 1]]
            parts.append(Part(rows, cells, starts[first:last] - skipped, ends[first:last] - skipped))
    return parts
