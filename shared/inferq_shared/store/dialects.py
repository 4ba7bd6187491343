"""How each database is connected to, and how a write begins on it."""

import re
from enum import IntEnum
from typing import Any

from sqlalchemy import Engine, create_engine, event, make_url

from inferq_shared import jsontext
from inferq_shared.errors import InferqError


class Lock(IntEnum):
    """What a write takes turns with on PostgreSQL. On SQLite, every write takes turns with every other."""

    # It changes only jobs that one worker holds, and then totals, in sorted order. Such writes go side by side.
    OWN_JOBS = 0
    # It changes only jobs that no worker holds. Such writes take turns with each other, beside the workers' own.
    INTAKE = 1
    # It runs alone, so it is atomic and cannot deadlock whatever it touches.
    EVERYTHING = 2


_WRITE_LOCK, _INTAKE_LOCK = 1768842854, 1768842855
# Set for each transaction, since PgBouncer refuses them at connection. The server drops a writer that freezes.
_BEGIN = "BEGIN; SET LOCAL lock_timeout = '5s'; SET LOCAL idle_in_transaction_session_timeout = '3s'"
_SHARED = f"SELECT pg_advisory_xact_lock_shared({_WRITE_LOCK})"
_POSTGRESQL_BEGIN = {
    Lock.OWN_JOBS: f"{_BEGIN}; {_SHARED}",
    Lock.INTAKE: f"{_BEGIN}; SELECT pg_advisory_xact_lock({_INTAKE_LOCK}); {_SHARED}",
    Lock.EVERYTHING: f"{_BEGIN}; SELECT pg_advisory_xact_lock({_WRITE_LOCK})",
}
_POSTGRESQL_DEFAULTS = {
    "connect_timeout": 3,
    "tcp_user_timeout": 10_000,
    "keepalives_idle": 10,
    "keepalives_interval": 2,
}
_SQLITE_PRAGMAS = (
    "busy_timeout = 5000",
    "journal_mode = WAL",
    # So that an accepted job survives a power cut.
    "synchronous = FULL",
    f"journal_size_limit = {8 * 2**20}",
)


def begin_statement(dialect: str, lock: Lock) -> str:
    return "BEGIN IMMEDIATE" if dialect == "sqlite" else _POSTGRESQL_BEGIN[lock]


def make_engine(address: str) -> Engine:
    # Hosting services hand out URLs with the shorter name.
    url = make_url(re.sub(r"^postgres(ql)?://", "postgresql+psycopg://", address))
    options: dict[str, Any] = {}
    if url.get_backend_name() == "postgresql":
        defaults = {name: value for name, value in _POSTGRESQL_DEFAULTS.items() if name not in url.query}
        options = {
            # Reads then cost no BEGIN and ROLLBACK. Writes begin their own transaction.
            "isolation_level": "AUTOCOMMIT",
            # Behind a transaction pooler, the next statement may reach a server that lacks a prepared one.
            "connect_args": {**defaults, "prepare_threshold": None},
        }
    elif url.get_backend_name() != "sqlite":
        raise InferqError("The database must be SQLite or PostgreSQL.")
    engine = create_engine(
        url,
        **options,
        # Parameters hold prompts, which must not reach a log.
        hide_parameters=True,
        json_serializer=lambda value: jsontext.dump(value).decode(),
        pool_size=8,
        max_overflow=8,
        pool_timeout=5,
    )
    if engine.dialect.name == "sqlite":
        event.listen(engine, "connect", _configure_sqlite)
    return engine


def _configure_sqlite(connection: Any, _: Any) -> None:
    connection.isolation_level = None
    connection.executescript("".join(f"PRAGMA {pragma};" for pragma in _SQLITE_PRAGMAS))
