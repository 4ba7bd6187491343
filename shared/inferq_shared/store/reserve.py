"""Disk space that is held beside a SQLite database, so that deleting still works when the disk is full."""

import os
import shutil
import sqlite3
from pathlib import Path

from inferq_shared.errors import InferqError

_MB = 2**20
_RESERVE_MB = 16
# The reserve is taken again only with this much to spare.
_SPARE_MB = 2


class Reserve:
    """A file. The write that finds the disk full deletes it, and while it is missing no process adds data."""

    def __init__(self, database: Path) -> None:
        self._path = database.with_name(f"{database.name}-reserve")

    def require(self) -> None:
        if not self._path.exists() and not self._take():
            message = "The database's disk is full. Delete batches, files or jobs, or free some space on it."
            raise InferqError(message, "unavailable")

    def release_for(self, error: BaseException | None) -> bool:
        """True if the error means a full disk, and room has now been made."""
        full = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL or self._free_mb() < 1
        if released := full and self._path.exists():
            self._path.unlink(missing_ok=True)
        return released

    def _take(self) -> bool:
        if self._free_mb() < _RESERVE_MB + _SPARE_MB:
            return False
        try:
            with self._path.open("wb") as file:
                # Random, since a file system may compress.
                file.writelines([os.urandom(_MB)] * _RESERVE_MB)
        except OSError:
            self._path.unlink(missing_ok=True)
            return False
        return True

    def _free_mb(self) -> float:
        return shutil.disk_usage(self._path.parent).free / _MB
