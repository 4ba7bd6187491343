"""The depths of the queues, for callers who ask again and again."""

import threading
import time
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Row

from inferq_shared.store import counters
from inferq_shared.store.database import Database

# A count is reused for this many times as long as it took.
_CACHE_FACTOR = 20
_MAX_CACHE_S = 60


class Depths:
    """Counting takes as long as the queues are deep, so deep queues are counted less often."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._counts: dict[str | None, tuple[float, Sequence[Row[*tuple[Any, ...]]]]] = {}
        self._lock = threading.Lock()

    def read(self, owner: str | None) -> Sequence[Row[*tuple[Any, ...]]]:
        """The rows of `counters.depths`. An owner of None is everybody."""
        with self._lock:
            started_at = time.monotonic()
            fresh_until, rows = self._counts.get(owner, (started_at, ()))
            if fresh_until <= started_at:
                rows = self._database.read(counters.depths, owner)
                cache_s = min(_CACHE_FACTOR * (time.monotonic() - started_at), _MAX_CACHE_S)
                self._counts[owner] = (time.monotonic() + cache_s, rows)
            return rows
