"""Deletes results that are older than `keep_results_s`."""

from collections.abc import Callable
from functools import partial

from inferq_shared.process import Loop
from inferq_shared.store import pruning
from inferq_shared.store.database import Database
from inferq_shared.store.slices import in_slices


def start_pruning(database: Database, keep_s: float, on_pruned: Callable[[], None]) -> None:
    def prune() -> None:
        for _ in in_slices(database, partial(pruning.prune_some, keep_s=keep_s)):
            pass
        on_pruned()

    Loop("pruning", prune, interval_s=min(60, keep_s)).start()
