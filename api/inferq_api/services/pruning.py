"""Deletes results that are older than `keep_results_s`."""

import time
from collections.abc import Callable

from inferq_shared.process import Loop
from inferq_shared.store import pruning
from inferq_shared.store.database import Database


def start_pruning(database: Database, keep_s: float, on_pruned: Callable[[], None]) -> None:
    def prune() -> None:
        while database.write(pruning.prune_some, keep_s):
            # Let other processes have the write lock in between.
            time.sleep(0.1)
        on_pruned()

    Loop("pruning", prune, interval_s=min(60, keep_s)).start()
