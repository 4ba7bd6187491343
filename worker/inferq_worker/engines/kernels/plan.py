"""Plans one step's attention for the CPU's kernel. Every layer reuses the plan."""

import numpy as np

from inferq_worker.engines.common.spans import Mask, Part, Span, cascade_parts
from inferq_worker.engines.kernels.attention import ONE_ROW_KEYS, AttentionPlan
from inferq_worker.engines.kernels.vectors import LANES

# Registers of queries that one thread takes past the same keys.
_TASK_TILES = 6


def plan_attention(spans: list[Span], group: int, mask: Mask) -> AttentionPlan:
    """`group` query heads share a key head."""
    return plan_parts(cascade_parts(spans, mask), group)


def plan_parts(every: list[Part], group: int) -> AttentionPlan:
    # The largest first, so that the threads end together.
    parts = sorted((part for part in every if len(part.rows) > 1), key=lambda part: -len(part.rows) * len(part.cells))
    step, tasks, tasked = LANES * -(-_TASK_TILES // group), [], 0
    for part in parts:
        start, tasked = tasked, tasked + len(part.rows)
        tasks += [(first, min(first + step, tasked)) for first in range(start, tasked, step)]
    parts += [piece for part in every if len(part.rows) == 1 for piece in _pieces(part)]
    rows, cells, starts, ends = map(np.concatenate, zip(*parts, strict=True))
    counts, lengths = np.array([(len(part.rows), len(part.cells)) for part in parts]).T
    offsets = (lengths.cumsum() - lengths).repeat(counts)
    return AttentionPlan(
        cells,
        rows,
        starts=offsets + starts,
        ends=offsets + ends,
        tasks=np.array(tasks, np.int64).reshape(-1, 2),
        one_row=np.arange(tasked, len(rows)),
        by_row=rows.argsort(kind="stable"),
        row_starts=np.concatenate([[0], np.bincount(rows).cumsum()]),
    )


def _pieces(part: Part) -> list[Part]:
    if len(part.cells) <= ONE_ROW_KEYS:
        return [part]
    pieces = (part.cells[start : start + ONE_ROW_KEYS] for start in range(0, len(part.cells), ONE_ROW_KEYS))
    return [Part.unmasked(part.rows, cells) for cells in pieces]
