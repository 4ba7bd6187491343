"""Plans one step's attention for the CPU's kernel. Every layer reuses the plan."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from inferq_worker.engines.common.cells import Indices
from inferq_worker.engines.common.spans import Mask, Part, Span, cascade_parts, visible
from inferq_worker.engines.kernels.microkernel import PANEL

BLOCK_KEYS, NARROW_KEYS = 64, 128
# A part with no more queries for each key head would leave most of a panel's columns empty.
_NARROW_QUERIES = PANEL // 3
# Queries that one thread takes past the same keys. Their state is on its stack.
_TASK_QUERIES = 192
# More of an answer's rows than this come together only when it is computed again.
_MOST_ANSWER_ROWS = 64


class AttentionPlan(NamedTuple):
    """A partial is one row's attention over one range of `cells`. A row's result merges all of its partials."""

    cells: Indices
    # For each partial: its row, and where its range starts and ends. Neither end goes back within a task.
    rows: Indices
    starts: Indices
    ends: Indices
    # Tasks: ranges of partials that read much the same cells. A narrow one reads at most NARROW_KEYS. A wide one also
    # has the start of its first block of cells, and whether it multiplies in 16-bit integers.
    wide: Indices
    narrow: Indices
    # Row r's partials are by_row[row_starts[r] : row_starts[r + 1]].
    by_row: Indices
    row_starts: Indices


def plan_attention(spans: list[Span], group: int, mask: Mask, in_integers: bool) -> AttentionPlan:
    """`group` query heads share a key head."""
    others = [span for span in spans if span.seeded_from is None or not in_integers]
    seeded = [_seeded_parts(span, mask) for span in spans if span.seeded_from is not None and in_integers]
    prompts, answers = ([parts[which] for parts in seeded if len(parts[which].rows)] for which in (0, 1))
    return plan_parts(cascade_parts(others, mask) if others else [], group, in_integers, prompts, answers)


def _seeded_parts(span: Span, mask: Mask) -> tuple[Part, Part]:
    """Its rows of the prompt, and of the answer.

    Rounding to 16 bits turns a last bit's difference into one that changes sampled tokens. So each position's attention
    is summed in one order whatever else is in the step: by one kernel, in blocks at fixed positions, with no cascade.
    """
    starts, ends = visible(span, mask)
    rows, skipped = np.arange(span.row, span.row + span.length), starts[0] // NARROW_KEYS * NARROW_KEYS
    answered = min(span.length, max(0, len(span.cells) - cast(int, span.seeded_from)))
    cut = span.length - (answered if answered <= _MOST_ANSWER_ROWS else 0)
    prompt, answer = (
        Part(rows[own], span.cells[skipped:], starts[own] - skipped, ends[own] - skipped)
        for own in (slice(cut), slice(cut, None))
    )
    return prompt, answer


def plan_parts(
    every: list[Part], group: int, in_integers: bool, wide_floats: Sequence[Part] = (), narrow: Sequence[Part] = ()
) -> AttentionPlan:
    """Each of `every` goes to the kernel that suits it."""
    most_rows = max(1, _NARROW_QUERIES // group)
    wide = [(part, in_integers) for part in every if len(part.rows) > most_rows] + [(p, False) for p in wide_floats]
    # The largest first, so that the threads end together.
    wide.sort(key=lambda entry: -len(entry[0].rows) * len(entry[0].cells))
    step, tasks, row, cell = max(1, _TASK_QUERIES // group), [], 0, 0
    for part, integers in wide:
        for first in range(0, len(part.rows), step):
            begin = part.starts[first] // BLOCK_KEYS * BLOCK_KEYS
            tasks.append((row + first, row + min(first + step, len(part.rows)), cell + begin, integers))
        row, cell = row + len(part.rows), cell + len(part.cells)
    narrow = [*narrow, *(part for part in every if len(part.rows) <= most_rows)]
    parts = [part for part, _ in wide] + [piece for part in narrow for piece in _pieces(part)]
    rows, cells, starts, ends = map(np.concatenate, zip(*parts, strict=True))
    counts, lengths = np.array([(len(part.rows), len(part.cells)) for part in parts]).T
    offsets, lasts = (lengths.cumsum() - lengths).repeat(counts), counts.cumsum()
    return AttentionPlan(
        cells,
        rows,
        starts=offsets + starts,
        ends=offsets + ends,
        wide=np.array(tasks, np.int64).reshape(-1, 4),
        narrow=np.stack([lasts - counts, lasts], axis=1)[len(wide) :],
        by_row=rows.argsort(kind="stable"),
        row_starts=np.concatenate([[0], np.bincount(rows).cumsum()]),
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
