"""Gives deleted data's disk space back."""

from inferq_shared.process import Loop
from inferq_shared.store import space
from inferq_shared.store.database import Database
from inferq_shared.store.slices import in_slices

_INTERVAL_S = 5


class Compaction:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._erased = False
        self._loop = Loop("compaction", self._run_once, _INTERVAL_S)
        self.start, self.stop = self._loop.start, self._loop.stop

    def wake(self) -> None:
        """Call after a large deletion."""
        self._erased = True
        self._loop.wake()

    def _run_once(self) -> None:
        erased, self._erased = self._erased, False
        if not self._database.sqlite_path:
            # Smaller deletions are left to autovacuum.
            if erased:
                self._database.read(space.vacuum)
        elif erased or self._database.read(space.has_free_pages):
            for _ in in_slices(self._database, space.return_pages):
                pass
            self._database.read(space.truncate_log)
