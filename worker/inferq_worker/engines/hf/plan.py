"""Plans one step's attention: which queries meet which cells, in a few dense calls.

Queries that share a long prefix meet it together, once, and meet the rest of their cells apart. Each such meeting
is a part. Parts of like shape are padded into a block, which is one call. Every layer reuses the plan.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from inferq_worker.engines.cells import Indices

# Costs, in units of one query meeting one key.
_CALL_COST = 4000
_KEY_READ_COST = 8
# A shared stretch gets a part of its own if that saves this many reads of a key.
WORTH_SHARING_KEYS = 2000
# Bounds a block's copy of the keys and values, and its mask.
_MAX_BLOCK_KEYS = 8192
# A long chunk is cut up, so that its early queries do not meet, and then mask, its late keys.
_MAX_CAUSAL_QUERIES = 128


class Span(NamedTuple):
    """One feed: its slot's cells, whose last `length` belong to the step's rows from `row` on."""

    cells: Indices
    row: int
    length: int


class Part(NamedTuple):
    rows: Indices
    cells: Indices
    # Each row sees this many of the first cells.
    limits: Indices


@dataclass(frozen=True)
class Block:
    # [parts, queries], and the same for limits. Padding repeats a real query, and is false in `real`.
    rows: Indices
    limits: Indices
    real: np.ndarray
    # [parts, keys]. Padding repeats a real cell, since an unwritten one could hold NaN.
    cells: Indices


def plan_blocks(spans: list[Span], *, share: bool, window: int | None) -> list[Block]:
    parts: list[Part] = []
    if share and not window and len(spans) > 1:
        parts, spans = _split_off_shared(spans)
    parts += [part for span in spans for part in _causal_parts(span, window)]
    return [_pad(group) for group in _group(parts)]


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
            if (counts[end - 1] - 1) * (end - start) >= WORTH_SHARING_KEYS:
                last = int(span.cells[end - 1])
                stretches[last] = span.cells[start:end]
                rows[last] += range(span.row, span.row + span.length)
                start = end
        rests.append(span._replace(cells=span.cells[start:]))
    parts = [
        Part(np.array(rows[last]), cells, np.full(len(rows[last]), len(cells))) for last, cells in stretches.items()
    ]
    return parts, rests


def _causal_parts(span: Span, window: int | None) -> Iterator[Part]:
    past = len(span.cells) - span.length
    for start in range(0, span.length, _MAX_CAUSAL_QUERIES):
        end = min(start + _MAX_CAUSAL_QUERIES, span.length)
        first = max(0, past + start + 1 - window) if window else 0
        offsets = np.arange(start, end)
        yield Part(span.row + offsets, span.cells[first : past + end], past + 1 - first + offsets)


def _group(parts: list[Part]) -> Iterator[list[Part]]:
    """Fill a block while its padding costs less than another call would."""
    group: list[Part] = []
    queries = keys = useful = 0
    for part in sorted(parts, key=lambda part: (len(part.rows).bit_length(), len(part.cells)), reverse=True):
        cost = _cost(len(part.rows), len(part.cells))
        queries, keys = max(queries, len(part.rows)), max(keys, len(part.cells))
        size = len(group) + 1
        if group and (size * _cost(queries, keys) - useful - cost > _CALL_COST or size * keys > _MAX_BLOCK_KEYS):
            yield group
            group, queries, keys, useful = [], len(part.rows), len(part.cells), 0
        group.append(part)
        useful += cost
    yield group


def _cost(queries: int, keys: int) -> int:
    return keys * (queries + _KEY_READ_COST)


def _pad(parts: list[Part]) -> Block:
    def padded(arrays: list[Indices]) -> Indices:
        table = np.empty((len(arrays), max(map(len, arrays))), np.int64)
        for line, array in zip(table, arrays, strict=True):
            line[: len(array)], line[len(array) :] = array, array[-1]
        return table

    rows = padded([part.rows for part in parts])
    real = np.arange(rows.shape[1]) < np.array([len(part.rows) for part in parts])[:, None]
    return Block(rows, padded([part.limits for part in parts]), real, padded([part.cells for part in parts]))
