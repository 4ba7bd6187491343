"""What supervisors and gateways tell each other about loading and unloading models.

A supervisor has a row in `workers` for each of its models, so that a model is known while no worker runs it.
That row's state is unloaded, loading, loaded, unloading, failed or stopped.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import Connection, func, select, update
from sqlalchemy.dialects import postgresql, sqlite

from inferq_shared.broker import worker_queue
from inferq_shared.store import queues
from inferq_shared.store.tables import counters, jobs, model_orders, now, workers
from inferq_shared.store.workers import Worker

SUPERVISOR_PREFIX = "supervisor_"

_ENDINGS = counters.c.name.in_(("succeeded", "failed", "cancelled"))
# A range of the index, which holds only the few lines that are on their way to a worker.
_SENT_LINES = select(jobs.c.model).where(jobs.c.status == "queued", jobs.c.queue >= worker_queue("worker")).distinct()
_RUNNING = (
    select(jobs.c.model, now() - func.min(jobs.c.started_at), func.max(jobs.c.attempts))
    .where(jobs.c.status == "running")
    .group_by(jobs.c.model)
)


class Order(NamedTuple):
    load: bool
    ordered_at: float


class Work(NamedTuple):
    unfinished: bool = False
    # How long the oldest running job has run. Infinite while a job runs that has been interrupted before.
    running_s: float = 0
    # It changes with every job that ends, and so shows one that came and went between two looks.
    tally: float | None = None


def is_supervisor(row: Worker) -> bool:
    return row.id.startswith(SUPERVISOR_PREFIX)


def order(connection: Connection, model: str, load: bool) -> float:
    """Replace the model's order. Returns the new one's time."""
    insert = sqlite.insert if connection.dialect.name == "sqlite" else postgresql.insert
    values = {"load": load, "ordered_at": now()}
    upsert = insert(model_orders).values(model=model, **values)
    upsert = upsert.on_conflict_do_update(index_elements=["model"], set_=values)
    return float(connection.execute(upsert.returning(model_orders.c.ordered_at)).scalar_one())


def orders(connection: Connection) -> dict[str, Order]:
    return {row.model: Order(row.load, row.ordered_at) for row in connection.execute(select(model_orders))}


def work(connection: Connection, models: Collection[str]) -> dict[str, Work]:
    if not models:
        return {}
    # Read in the order that a job moves, so that one that moves meanwhile is still seen.
    waiting = {model for model in models if queues.has_waiting(connection, model)}
    waiting.update(connection.scalars(_SENT_LINES))
    running = {model: age if tries == 1 else math.inf for model, age, tries in connection.execute(_RUNNING)}
    return {
        model: Work(
            model in waiting or model in running,
            running.get(model, 0),
            connection.scalar(select(func.sum(counters.c.total)).where(counters.c.model == model, _ENDINGS)),
        )
        for model in models
    }


def mark_stopped(connection: Connection, row_ids: Collection[str]) -> None:
    connection.execute(update(workers).where(workers.c.id.in_(row_ids)).values(state="stopped"))
