"""Gives the space of deleted data back to the file system."""

import logging
import shutil
from pathlib import Path

from sqlalchemy import Connection

log = logging.getLogger(__name__)

_INCREMENTAL = 2
# Fewer free pages than this are soon used again.
_WORTH_RETURNING_PAGES = 256
_LARGE_TABLES = "jobs, requests, responses, event_logs, images, file_chunks"


def enable_incremental_vacuum(connection: Connection, path: Path) -> None:
    """For SQLite, which has to rewrite the file once for it. If there is no room for that, a later start does it."""
    if connection.exec_driver_sql("PRAGMA auto_vacuum").scalar() == _INCREMENTAL:
        return
    if shutil.disk_usage(path.parent).free < 2 * path.stat().st_size:
        log.warning("The database will not shrink until inferq starts with twice its size free on the disk.")
        return
    for statement in ("PRAGMA auto_vacuum = INCREMENTAL", "VACUUM"):
        connection.exec_driver_sql(statement)
    truncate_log(connection)


def has_free_pages(connection: Connection) -> bool:
    return _free_pages(connection) > _WORTH_RETURNING_PAGES


def return_pages(connection: Connection, _: int, limit: int) -> int:
    """A slice of SQLite's incremental vacuum. Returns the number of pages."""
    before = _free_pages(connection)
    # Each step of this statement frees one page, and the driver may take only one step.
    cursor = connection.connection.cursor()
    for _ in range(min(before, limit)):
        cursor.execute("PRAGMA incremental_vacuum(1)")
    cursor.close()
    return before - _free_pages(connection)


def truncate_log(connection: Connection) -> None:
    """SQLite's file shrinks only at a checkpoint."""
    connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").all()


def vacuum(connection: Connection) -> None:
    """For PostgreSQL. It returns the empty end of each table, and makes the rest of the space reusable."""
    connection.exec_driver_sql(f"VACUUM {_LARGE_TABLES}")


def _free_pages(connection: Connection) -> int:
    return int(connection.exec_driver_sql("PRAGMA freelist_count").scalar_one())
