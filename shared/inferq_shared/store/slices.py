"""Large changes as many short writes, so that other writes get their turn in between."""

import time
from collections.abc import Callable, Iterator

from sqlalchemy import Connection

from inferq_shared.store.database import Database

_TARGET_S = 0.025
_FIRST_ROWS, _MOST_ROWS = 16, 4096


def in_slices(database: Database, change: Callable[[Connection, int, int], int]) -> Iterator[int]:
    """Calls `change(connection, rows_done, limit)` until it handles no row, and yields each count.

    The limit follows how long a slice takes, since a row may be a label or ten images.
    """
    done, limit = 0, _FIRST_ROWS

    def timed(connection: Connection) -> tuple[int, float]:
        started_at = time.monotonic()
        return change(connection, done, limit), time.monotonic() - started_at

    while True:
        count, seconds = database.write(timed)
        if not count:
            return
        done += count
        limit = max(1, min(2 * limit, _MOST_ROWS, int(limit * _TARGET_S / max(seconds, 1e-4))))
        yield count
        # SQLite has no queue for its lock: a process that wants it must find it free.
        time.sleep(min(seconds, _TARGET_S))
