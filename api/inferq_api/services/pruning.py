"""Deletes results that are older than `keep_results_s`, and responses that were not to be stored."""

from collections.abc import Callable
from functools import partial

from inferq_shared.process import Loop
from inferq_shared.store import pruning, responses
from inferq_shared.store.database import Database
from inferq_shared.store.slices import in_slices

_INTERVAL_S = 60


def start_pruning(database: Database, keep_s: float | None, on_pruned: Callable[[], None]) -> None:
    def prune() -> None:
        if database.read(responses.expired, 1):
            sum(in_slices(database, pruning.remove_unstored))
        if keep_s:
            sum(in_slices(database, partial(pruning.prune_some, keep_s=keep_s)))
            on_pruned()

    Loop("pruning", prune, interval_s=min(_INTERVAL_S, keep_s or _INTERVAL_S)).start()
