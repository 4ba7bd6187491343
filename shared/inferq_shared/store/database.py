"""Connections, migrations, and one writer thread a process that commits concurrent writes together."""

import sqlite3
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar, cast

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import Connection
from sqlalchemy.exc import ArgumentError, DatabaseError, OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeout
from tenacity import Retrying, retry_if_exception, stop_after_attempt

from inferq_shared.errors import InferqError
from inferq_shared.settings import Settings
from inferq_shared.store import space
from inferq_shared.store.dialects import Lock, begin_statement, make_engine
from inferq_shared.store.reserve import Reserve

P = ParamSpec("P")
T = TypeVar("T")
Item = TypeVar("Item")


class _Write(NamedTuple):
    # Takes a list of items, and returns a result for each.
    change: Callable[[Connection, list[Any]], list[Any]]
    items: list[Any]
    lock: Lock
    done: Future[list[Any]]


# A pooled connection may have been closed by its server. Asking first would cost every query a round trip.
_RECONNECTING = Retrying(
    retry=retry_if_exception(lambda error: getattr(error, "connection_invalidated", False)),
    stop=stop_after_attempt(2),
    reraise=True,
)


class Database:
    def __init__(self, url: str) -> None:
        self.engine = make_engine(url)
        name = self.engine.url.database
        self.sqlite_path = Path(name) if name and self.engine.dialect.name == "sqlite" else None
        self._reserve = Reserve(self.sqlite_path) if self.sqlite_path else None
        self._writes: SimpleQueue[_Write] = SimpleQueue()

    def migrate(self) -> None:
        """Call once, before any write."""
        self._commit([write := _Write(_call_each, [_migrate], Lock.EVERYTHING, Future())])
        write.done.result()
        if self.sqlite_path:
            # Another process may be doing the same.
            with suppress(InferqError):
                self.read(space.enable_incremental_vacuum, self.sqlite_path)
        threading.Thread(target=self._write_forever, name="writer", daemon=True).start()

    def require_room(self) -> None:
        """Call before a write that adds data. On a full disk, what room is left is for deleting."""
        if self._reserve:
            self._reserve.require()

    def read(self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return cast(T, _RECONNECTING(self._read, lambda connection: query(connection, *args, **kwargs)))
        except Exception as error:
            if _is_outage(error):
                raise _unavailable(error) from None
            raise

    def write(self, change: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Return once the change is on disk. It may be rolled back and run again, so it must touch only SQL."""
        return self.write_under(Lock.EVERYTHING, change, *args, **kwargs)

    def write_under(
        self, lock: Lock, change: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        (result,) = self.write_merged(lock, _call_each, [lambda connection: change(connection, *args, **kwargs)])
        return cast(T, result)

    def write_merged(
        self, lock: Lock, change: Callable[[Connection, list[Item]], list[T]], items: list[Item]
    ) -> list[T]:
        """For a change that returns a result for each item. Waiting writes of the same change become one call."""
        self._writes.put(write := _Write(change, items, lock, Future()))
        return write.done.result()

    def _read(self, query: Callable[[Connection], T]) -> T:
        with self.engine.connect() as connection:
            return query(connection)

    def _write_forever(self) -> None:
        while True:
            self._commit([self._writes.get(), *(self._writes.get() for _ in range(self._writes.qsize()))])

    def _commit(self, writes: list[_Write]) -> None:
        try:
            results = self._transact(writes)
        except Exception as error:
            if not _is_outage(error) and len(writes) > 1:
                for write in writes:
                    self._commit([write])
            elif not _is_outage(error):
                writes[0].done.set_exception(error)
            elif self._reserve and self._reserve.release_for(getattr(error, "orig", error)):
                self._commit(writes)
            else:
                for write in writes:
                    write.done.set_exception(_unavailable(error))
        else:
            for write in writes:
                write.done.set_result([next(results[write.change]) for _ in write.items])

    def _transact(self, writes: list[_Write]) -> dict[Any, Iterator[Any]]:
        items: defaultdict[Any, list[Any]] = defaultdict(list)
        for write in writes:
            items[write.change] += write.items
        with _RECONNECTING(self._begin, max(write.lock for write in writes)) as connection:
            results = {change: iter(change(connection, merged)) for change, merged in items.items()}
            connection.commit()
        return results

    def _begin(self, lock: Lock) -> Connection:
        with ExitStack() as on_error:
            connection = on_error.enter_context(self.engine.connect())
            connection.exec_driver_sql(begin_statement(connection.dialect.name, lock))
            on_error.pop_all()
        return connection


def _call_each(connection: Connection, changes: list[Callable[[Connection], Any]]) -> list[Any]:
    return [change(connection) for change in changes]


def open_database(settings: Settings) -> Database:
    """Connect, and bring the schema up to date."""
    try:
        database = Database(settings.database_url or f"sqlite:///{_private_file(settings.data_dir / 'inferq.db')}")
        database.migrate()
    except (ArgumentError, CommandError, ImportError, OSError) as error:
        raise InferqError(f"Cannot open the database: {error}") from None
    except DatabaseError as error:
        raise InferqError(f"Cannot open the database: {error.orig}") from None
    return database


def _private_file(path: Path) -> Path:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not path.exists():
        path.touch(mode=0o600)
    return path.resolve()


def _migrate(connection: Connection) -> None:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "inferq_shared.store:migrations")
    command.upgrade(config, "head")


def _is_outage(error: Exception) -> bool:
    return isinstance(error, OperationalError | PoolTimeout | sqlite3.OperationalError) or getattr(
        error, "connection_invalidated", False
    )


def _unavailable(error: Exception) -> InferqError:
    reason = str(getattr(error, "orig", error)).partition("\n")[0]
    return InferqError(f"The database is unavailable: {reason}", "unavailable")
