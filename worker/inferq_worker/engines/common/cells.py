"""KV memory as a pool of cells, one a token. Slots that share a prefix point at the same cells."""

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
_NONE: Indices = np.empty(0, np.int64)


class Cells:
    def __init__(self, capacity: int) -> None:
        self._users = np.zeros(capacity, np.int32)
        # A stack. Freed cells are reused first, so memory that was never needed is never touched.
        self._free = np.arange(capacity - 1, -1, -1)
        self.free_count = capacity
        self._slots: dict[int, Indices] = {}

    def of(self, slot: int) -> Indices:
        """The slot's cells, in token order."""
        return self._slots.get(slot, _NONE)

    def extend(self, slot: int, count: int) -> None:
        if count > self.free_count:
            raise MemoryError("The KV cache is full.")
        self.free_count -= count
        self._append(slot, self._free[self.free_count : self.free_count + count][::-1])

    def share(self, source: int, target: int, length: int) -> None:
        self._append(target, self.of(source)[:length])

    def truncate(self, slot: int, length: int) -> None:
        cells = self.of(slot)
        if length < len(cells):
            self._slots[slot], dropped = cells[:length], cells[length:]
            self._users[dropped] -= 1
            unused = dropped[self._users[dropped] == 0]
            self._free[self.free_count : self.free_count + len(unused)] = unused[::-1]
            self.free_count += len(unused)

    def _append(self, slot: int, cells: Indices) -> None:
        self._users[cells] += 1
        self._slots[slot] = np.concatenate([self.of(slot), cells])
