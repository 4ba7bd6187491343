"""Workers announce themselves here. One that stops doing so is no longer alive."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Select, delete, insert, select, update

from inferq_shared.jobs import Json
from inferq_shared.store.tables import now, workers

_ALIVE = (workers.c.expires_at > now()) & (workers.c.state != "stopped")
_ALL: Select[*tuple[Any, ...]] = select(
    *workers.c["id", "model", "state", "capacity", "details"], _ALIVE, now() - workers.c.expires_at
).order_by(workers.c.id)


@dataclass
class Worker:
    id: str
    model: str
    state: str
    capacity: int
    details: Json
    alive: bool = True
    # How long ago its last announcement ran out.
    silent_s: float = 0


def announce(connection: Connection, worker: Worker, lease_s: float) -> None:
    values = {"state": worker.state, "details": worker.details, "expires_at": now() + lease_s}
    if not connection.execute(update(workers).where(workers.c.id == worker.id).values(values)).rowcount:
        # A model's dead workers stay until the next one comes, so that the model is known while it is away.
        connection.execute(delete(workers).where(workers.c.model == worker.model, ~_ALIVE))
        connection.execute(insert(workers).values(id=worker.id, model=worker.model, capacity=worker.capacity, **values))


def known(connection: Connection) -> list[Worker]:
    return [Worker(*row) for row in connection.execute(_ALL)]
