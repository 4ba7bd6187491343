"""Plans one step's attention for the CPU's kernel. Every layer reuses the plan."""

from typing import NamedTuple

import numpy as np

from inferq_worker.engines.common.cells import Indices
from inferq_worker.engines.common.spans import Mask, Part, Span, cascade_parts
from inferq_worker.engines.kernels.microkernel import PANEL

NARROW_KEYS = 128
# A part with no more queries for each key head would leave most of a panel's columns empty.
_NARROW_QUERIES = PANEL // 3
# Queries that one thread takes past the same keys.
_TASK_QUERIES = 192


class AttentionPlan(NamedTuple):
    """A partial is one row's attention over one range of `cells`. A row's result merges all of its partials."""

    cells: Indices
    # For each partial: its row, and where its range starts and ends. Neither end goes back within a task.
    rows: Indices
    starts: Indices
    ends: Indices
    # Each is [tasks, 2]: ranges of partials that read much the same cells. Narrow ones read at most NARROW_KEYS.
    wide: Indices
    narrow: Indices
    # Row r's partials are by_row[row_starts[r] : row_starts[r + 1]].
    by_row: Indices
    row_starts: Indices
    # Whether the wide tasks multiply in 16-bit integers.
    in_integers: bool


def plan_attention(spans: list[Span], group: int, mask: Mask, in_integers: bool) -> AttentionPlan:
    """`group` query heads share a key head."""
    return plan_parts(cascade_parts(spans, mask), group, in_integers)


def plan_parts(every: list[Part], group: int, in_integers: bool) -> AttentionPlan:
    most_rows = max(1, _NARROW_QUERIES // group)
    # The largest first, so that the threads end together.
    parts = sorted((p for p in every if len(p.rows) > most_rows), key=lambda part: -len(part.rows) * len(part.cells))
    step, wide, tasked = PANEL * -(-_TASK_QUERIES // (PANEL * group)), [], 0
    for part in parts:
        start, tasked = tasked, tasked + len(part.rows)
        wide += [(first, min(first + step, tasked)) for first in range(start, tasked, step)]
    wide_parts = len(parts)
    parts += [piece for part in every if len(part.rows) <= most_rows for piece in _pieces(part)]
    rows, cells, starts, ends = map(np.concatenate, zip(*parts, strict=True))
    counts, lengths = np.array([(len(part.rows), len(part.cells)) for part in parts]).T
    offsets, lasts = (lengths.cumsum() - lengths).repeat(counts), counts.cumsum()
    return AttentionPlan(
        cells,
        rows,
        starts=offsets + starts,
        ends=offsets + ends,
        wide=np.array(wide, np.int64).reshape(-1, 2),
        narrow=np.stack([lasts - counts, lasts], axis=1)[wide_parts:],
        by_row=rows.argsort(kind="stable"),
        row_starts=np.concatenate([[0], np.bincount(rows).cumsum()]),
        in_integers=in_integers,
    )


def _pieces(part: Part) -> list[Part]:
    """A row may see nothing of a piece."""
    if len(part.cells) <= NARROW_KEYS:
        return [part]
    return [
        Part(part.rows, part.cells[first : first + NARROW_KEYS], *(_clip(e - first) for e in (part.starts, part.ends)))
        for first in range(0, len(part.cells), NARROW_KEYS)
    ]


def _clip(places: Indices) -> Indices:
    return np.minimum(np.maximum(places, 0), NARROW_KEYS)
