"""Plans one step's attention: which queries attend to which cells. Every layer reuses the plan.

This is cascade attention: queries that share a prefix attend to it together, in one part, and to the rest of their
cells in parts of their own.
"""

from collections import defaultdict

import numpy as np

from inferq_worker.engines.common.cells import Indices
from inferq_worker.engines.common.spans import Mask, Part, Span, own_parts
from inferq_worker.engines.kernels.attention import ONE_ROW_KEYS, AttentionPlan
from inferq_worker.engines.kernels.vectors import LANES

# A shorter stretch of shared cells costs more to merge than it saves.
_WORTH_SHARING_KEYS = 16
# Registers of queries that one thread takes past the same keys.
_TASK_TILES = 6


def plan_attention(spans: list[Span], group: int, mask: Mask) -> AttentionPlan:
    """`group` query heads share a key head."""
    shared, rests = _split_off_shared(spans) if not mask.window and len(spans) > 1 else ([], spans)
    return plan_parts(shared + own_parts(rests, mask), group)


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
