"""The limit on each key's unfinished jobs."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from inferq_shared.errors import InferqError
from inferq_shared.store import jobs
from inferq_shared.store.database import Database

_RECOUNT_INTERVAL_S = 1


class Quota:
    """Counting takes as long as the queue is deep, so it is done only when the room found last time is used up."""

    def __init__(self, database: Database, limit: int) -> None:
        self._database = database
        self._limit = limit
        self._room: dict[str, int] = {}
        self._refused_at: dict[str, float] = {}
        self._promised: list[tuple[str, Callable[[], int]]] = []
        self._lock = threading.Lock()

    @contextmanager
    def promising(self, owner: str, remaining: Callable[[], int]) -> Iterator[None]:
        """While a batch's lines are being stored, those to come count too."""
        self._promised.append((owner, remaining))
        try:
            yield
        finally:
            self._promised.remove((owner, remaining))

    def take(self, owner: str, count: int) -> None:
        """With a count of 0, checks that there is room for one job."""
        with self._lock:
            room, now = self._room.get(owner, 0), time.monotonic()
            if room < max(count, 1) and now - self._refused_at.get(owner, -_RECOUNT_INTERVAL_S) >= _RECOUNT_INTERVAL_S:
                promised = sum(remaining() for other, remaining in list(self._promised) if other == owner)
                room = self._room[owner] = self._limit - promised - self._database.read(jobs.count_unfinished, owner)
                if room < max(count, 1):
                    self._refused_at[owner] = now
            if room < max(count, 1):
                raise InferqError(f"A key may have at most {self._limit:,} unfinished jobs.", "rate_limit_exceeded")
            self._room[owner] = room - count
