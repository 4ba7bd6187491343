"""What each supervisor says of each of its models, and the commands to load and unload them."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from sqlalchemy import Connection, select
from sqlalchemy.dialects import postgresql, sqlite

from inferq_shared.protocol.jobs import Kind
from inferq_shared.store import presence
from inferq_shared.store.schema import load_commands, now, supervisors

SupervisorState = Literal["unloaded", "loading", "loaded", "unloading", "failed", "stopped"]


@dataclass(frozen=True)
class SupervisorRecord:
    id: str
    model: str
    state: SupervisorState
    # Whether the model is kept loaded without work.
    resident: bool = True
    # When the last command that it has acted on was issued.
    applied_command_at: float = 0
    # Why the model could not be loaded. It stays while loading is tried again.
    error: str | None = None
    # These three are by the model's settings.
    possible_kinds: list[Kind] = field(default_factory=list)
    aliases: list[str] = field(default_factory=list)
    hub_id: str | None = None
    # These four are what a worker last reported.
    kinds: list[Kind] = field(default_factory=list)
    device: str | None = None
    memory_bytes: int | None = None
    vram_bytes: int | None = None
    alive: bool = True


class LoadCommand(NamedTuple):
    load: bool
    issued_at: float


_ANNOUNCED = [column for column in supervisors.c if column.name != "expires_at"]
_ALL = select(*_ANNOUNCED, presence.is_alive(supervisors).label("alive")).order_by(supervisors.c.id)


def announce(connection: Connection, record: SupervisorRecord, lease_s: float) -> None:
    presence.announce(connection, supervisors, {c.name: getattr(record, c.name) for c in _ANNOUNCED}, lease_s)


def known(connection: Connection) -> list[SupervisorRecord]:
    return [SupervisorRecord(**row._asdict()) for row in connection.execute(_ALL)]


def mark_stopped(connection: Connection, record_ids: Collection[str]) -> None:
    presence.mark_stopped(connection, supervisors, record_ids)


def issue_command(connection: Connection, model: str, load: bool) -> float:
    """Replace the model's command. Returns the new one's time."""
    insert = sqlite.insert if connection.dialect.name == "sqlite" else postgresql.insert
    values = {"load": load, "issued_at": now()}
    upsert = insert(load_commands).values(model=model, **values)
    upsert = upsert.on_conflict_do_update(index_elements=["model"], set_=values)
    return float(connection.execute(upsert.returning(load_commands.c.issued_at)).scalar_one())


def commands(connection: Connection) -> dict[str, LoadCommand]:
    return {row.model: LoadCommand(row.load, row.issued_at) for row in connection.execute(select(load_commands))}
