"""Connections, migrations, and one writer thread a process that commits concurrent writes together."""

import re
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar, cast

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import Connection, create_engine, event
from sqlalchemy.exc import ArgumentError, DatabaseError, OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeout

from inferq_shared import jsontext
from inferq_shared.errors import InferqError
from inferq_shared.settings import Settings

P = ParamSpec("P")
T = TypeVar("T")
Item = TypeVar("Item")


class _Write(NamedTuple):
    # Takes a list of items, and returns a result for each.
    change: Callable[[Connection, list[Any]], list[Any]]
    items: list[Any]
    done: Future[list[Any]]


_POSTGRESQL_OPTIONS: dict[str, Any] = {
    "pool_pre_ping": True,
    # Reads then cost no BEGIN and ROLLBACK. Writes begin their own transaction.
    "isolation_level": "AUTOCOMMIT",
    "connect_args": {
        "connect_timeout": 3,
        "tcp_user_timeout": 10_000,
        "keepalives_idle": 10,
        "keepalives_interval": 2,
        # The server drops a writer that freezes while it holds the lock.
        "options": "-c lock_timeout=5s -c idle_in_transaction_session_timeout=3s",
    },
}
# Writes take turns on both databases, so that every change is as atomic on one as on the other, and none deadlocks.
_BEGIN = {"sqlite": ["BEGIN IMMEDIATE"], "postgresql": ["BEGIN", "SELECT pg_advisory_xact_lock(1768842854)"]}


class Database:
    def __init__(self, url: str) -> None:
        # Hosting services hand out URLs with the shorter name.
        url = re.sub(r"^postgres(ql)?://", "postgresql+psycopg://", url)
        self.engine = create_engine(
            url,
            **(_POSTGRESQL_OPTIONS if url.startswith("postgresql") else {}),
            # Parameters hold prompts, which must not reach a log.
            hide_parameters=True,
            json_serializer=lambda value: jsontext.dump(value).decode(),
            pool_size=8,
            max_overflow=8,
            pool_timeout=5,
        )
        if self.engine.dialect.name not in _BEGIN:
            raise InferqError("The database must be SQLite or PostgreSQL.")
        if self.engine.dialect.name == "sqlite":
            event.listen(self.engine, "connect", _configure_sqlite)
        self._writes: SimpleQueue[_Write] = SimpleQueue()

    def migrate(self) -> None:
        """Call once, before any write."""
        self._commit([write := _Write(_call_each, [_migrate], Future())])
        write.done.result()
        threading.Thread(target=self._write_forever, name="writer", daemon=True).start()

    def read(self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            with self.engine.connect() as connection:
                return query(connection, *args, **kwargs)
        except Exception as error:
            if _is_outage(error):
                raise _unavailable(error) from None
            raise

    def write(self, change: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Return once the change is on disk. It may be rolled back and run again, so it must touch only SQL."""
        (result,) = self.write_merged(_call_each, [lambda connection: change(connection, *args, **kwargs)])
        return cast(T, result)

    def write_merged(self, change: Callable[[Connection, list[Item]], list[T]], items: list[Item]) -> list[T]:
        """For a change that returns a result for each item. Waiting writes of the same change become one call."""
        self._writes.put(write := _Write(change, items, Future()))
        return write.done.result()

    def _write_forever(self) -> None:
        while True:
            self._commit([self._writes.get(), *(self._writes.get() for _ in range(self._writes.qsize()))])

    def _commit(self, writes: list[_Write]) -> None:
        try:
            with self.engine.begin() as connection:
                for statement in _BEGIN[connection.dialect.name]:
                    connection.exec_driver_sql(statement)
                items: defaultdict[Any, list[Any]] = defaultdict(list)
                for write in writes:
                    items[write.change] += write.items
                results = {change: iter(change(connection, merged)) for change, merged in items.items()}
        except Exception as error:
            if _is_outage(error):
                for write in writes:
                    write.done.set_exception(_unavailable(error))
            elif len(writes) == 1:
                writes[0].done.set_exception(error)
            else:
                for write in writes:
                    self._commit([write])
        else:
            for write in writes:
                write.done.set_result([next(results[write.change]) for _ in write.items])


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


def _configure_sqlite(connection: Any, _: Any) -> None:
    connection.isolation_level = None
    # FULL, so that an accepted job survives a power cut.
    connection.executescript("PRAGMA busy_timeout=5000; PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL;")


def _is_outage(error: Exception) -> bool:
    return isinstance(error, OperationalError | PoolTimeout) or getattr(error, "connection_invalidated", False)


def _unavailable(error: Exception) -> InferqError:
    reason = str(getattr(error, "orig", error)).partition("\n")[0]
    return InferqError(f"The database is unavailable: {reason}", "unavailable")
