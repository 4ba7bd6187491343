"""Which of a slot's cells each of a step's rows attends to."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from inferq_worker.engines.common.cells import Indices

# A long chunk is cut up, so that its early queries do not score, and then mask, its late keys.
_MAX_CAUSAL_QUERIES = 128
# A shorter stretch of shared cells costs more to merge than it saves.
_WORTH_SHARING_KEYS = 16


class Span(NamedTuple):
    """One feed: its slot's cells, whose last `length` belong to the step's rows from `row` on."""

    cells: Indices
    row: int
    length: int
    # The ranges of its own rows, counted from 0, that each hold a tile of a picture.
    tiles: tuple[tuple[int, int], ...] = ()
    # The feed's `seeded_from`.
    seeded_from: int | None = None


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


def new_cells(spans: list[Span]) -> Indices:
    """Each of the step's rows' own."""
    return np.concatenate([span.cells[-span.length :] for span in spans])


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


def cascade_parts(spans: list[Span], mask: Mask) -> list[Part]:
    """Cascade attention: queries that share a prefix attend to it in one part, and to the rest in their own."""
    windowed = mask.window and mask.window < max(len(span.cells) for span in spans)
    shared, rests = ([], spans) if windowed or len(spans) == 1 else _split_off_shared(spans)
    return shared + own_parts(rests, mask)


def _split_off_shared(spans: list[Span]) -> tuple[list[Part], list[Span]]:
    """Shared cells form a tree. Each stretch between two of its forks is a candidate."""
    readers = np.bincount(np.concatenate([span.cells for span in spans]))
    stretches: dict[int, Indices] = {}
    rows: defaultdict[int, list[int]] = defaultdict(list)
    rests = []
    for span in spans:
        counts = readers[span.cells]
        start = 0
        # The span's new cells have one reader, so every shared stretch ends in a fall.
        for end in (np.flatnonzero(counts[1:] != counts[:-1]) + 1).tolist():
            # A stretch that is too short joins the next one, which has the same start for all of its readers.
            if end - start >= _WORTH_SHARING_KEYS:
                last = int(span.cells[end - 1])
                stretches[last] = span.cells[start:end]
                rows[last] += range(span.row, span.row + span.length)
                start = end
        rests.append(span._replace(cells=span.cells[start:]))
    parts = [Part.unmasked(np.array(rows[last]), cells) for last, cells in stretches.items()]
    return parts, rests
