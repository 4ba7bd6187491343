"""The workers of the whole fleet."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from sqlalchemy import Connection, Select, select

from inferq_shared.protocol.jobs import Kind
from inferq_shared.store import presence
from inferq_shared.store.schema import workers

WorkerState = Literal["loading", "ready", "draining", "failed", "stopped"]
_ANNOUNCED = ("id", "model", "state", "capacity", "details")
_ALL: Select[*tuple[Any, ...]] = select(*workers.c[_ANNOUNCED], presence.is_alive(workers)).order_by(workers.c.id)


class WorkerDetails(TypedDict, total=False):
    """What /v1/workers shows. A worker adds to it as it loads."""

    host: str
    pid: int
    device: str | None
    cpus: list[int] | None
    threads: int
    kinds: list[Kind]
    path: str | None
    jobs: int
    memory_bytes: int
    vram_bytes: int
    # Why the model could not be loaded.
    error: str | None


@dataclass
class Worker:
    id: str
    model: str
    state: WorkerState
    capacity: int
    details: WorkerDetails
    alive: bool = True


def announce(connection: Connection, worker: Worker, lease_s: float) -> None:
    presence.announce(connection, workers, {name: getattr(worker, name) for name in _ANNOUNCED}, lease_s)


def known(connection: Connection) -> list[Worker]:
    return [Worker(*row) for row in connection.execute(_ALL)]


def mark_stopped(connection: Connection, worker_ids: Collection[str]) -> None:
    presence.mark_stopped(connection, workers, worker_ids)
