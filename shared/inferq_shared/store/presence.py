"""What the rows of workers and of supervisors share: a process renews its row, or else counts as dead."""

from collections.abc import Collection

from sqlalchemy import ColumnElement, Connection, Table, delete, insert, update

from inferq_shared.protocol.jobs import Json
from inferq_shared.store.schema import now


def is_alive(table: Table) -> ColumnElement[bool]:
    return (table.c.expires_at > now()) & (table.c.state != "stopped")


def announce(connection: Connection, table: Table, values: Json, lease_s: float) -> None:
    values = {**values, "expires_at": now() + lease_s}
    if not connection.execute(update(table).where(table.c.id == values["id"]).values(values)).rowcount:
        # A model's dead rows stay until the next one comes, so that the model is known while it is away.
        connection.execute(delete(table).where(table.c.model == values["model"], ~is_alive(table)))
        connection.execute(insert(table).values(values))


def mark_stopped(connection: Connection, table: Table, ids: Collection[str]) -> None:
    connection.execute(update(table).where(table.c.id.in_(ids)).values(state="stopped"))
