"""The limit on each key's unfinished jobs."""

import threading
import time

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
        self._lock = threading.Lock()

    def take(self, owner: str, count: int) -> None:
        """With a count of 0, checks that there is room for one job."""
        with self._lock:
            room, now = self._room.get(owner, 0), time.monotonic()
            if room < max(count, 1) and now - self._refused_at.get(owner, -_RECOUNT_INTERVAL_S) >= _RECOUNT_INTERVAL_S:
                room = self._room[owner] = self._limit - self._database.read(jobs.count_unfinished, owner)
                if room < max(count, 1):
                    self._refused_at[owner] = now
            if room < max(count, 1):
                raise InferqError(f"A key may have at most {self._limit:,} unfinished jobs.", "rate_limit_exceeded")
            self._room[owner] = room - count
