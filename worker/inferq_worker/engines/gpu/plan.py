"""Plans one step's paged attention. Every layer reuses the plan."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from inferq_worker.engines.common.spans import Mask, Span, cascade_parts

# A task is one block of the kernel's threads: this many entries against one range of keys.
TASK_ENTRIES = 16
# A part with few rows is cut into ranges of this many keys, so that a long sequence still fills the GPU.
_SPLIT_KEYS = 1024
_FEW_ROWS = 64


class PagedPlan(NamedTuple):
    """An entry is one row's attention to one range of keys. Keys are numbered by their place in `cells`."""

    cells: Tensor
    # Its first entry, how many it has, and its range of keys.
    tasks: Tensor
    # Its row, and the range of keys that the row may see.
    entries: Tensor
    # Entries sorted by row, and each row's range among those.
    by_row: Tensor
    row_ranges: Tensor

    def to(self, device: torch.device) -> "PagedPlan":
        return PagedPlan(*(array.to(device) for array in self))


def plan_paged(spans: list[Span], mask: Mask) -> PagedPlan:
    """In the host's memory."""
    parts = cascade_parts(spans, mask)
    tasks, tables, offset, count = [], [], 0, 0
    for part in parts:
        table = np.stack([part.rows, part.starts + offset, part.ends + offset], axis=1)
        step = _SPLIT_KEYS if len(table) <= _FEW_ROWS else len(part.cells)
        for first in range(0, len(table), TASK_ENTRIES):
            entries = table[first : first + TASK_ENTRIES]
            # Within a part, both ends of the rows' ranges only rise.
            start, end = int(entries[0, 1]), int(entries[-1, 2])
            for key in range(start, end, step):
                tasks.append((count, len(entries), key, min(key + step, end)))
                tables.append(entries)
                count += len(entries)
        offset += len(part.cells)
    every = np.concatenate(tables)
    counts = np.bincount(every[:, 0])
    arrays = (
        np.concatenate([part.cells for part in parts]),
        np.array(tasks),
        every,
        every[:, 0].argsort(kind="stable"),
        np.stack([counts.cumsum() - counts, counts.cumsum()], axis=1),
    )
    return PagedPlan(*(torch.from_numpy(array.astype(np.int32)) for array in arrays))
