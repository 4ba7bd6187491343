"""What supervisors and gateways tell each other about loading and unloading models.

A supervisor has a row in `workers` for each of its models, so that a model is known while no worker runs it.
That row's state is unloaded, loading, loaded, unloading, failed or stopped.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import Connection, func, select, update
from sqlalchemy.dialects import postgresql, sqlite

from inferq_shared.store import queues
from inferq_shared.store.tables import jobs, model_orders, now, workers
from inferq_shared.store.workers import Worker

SUPERVISOR_PREFIX = "supervisor_"

# A range, unlike IS NOT NULL, skips the held-back lines in the index.
_SENT = select(jobs.c.model).where(jobs.c.status == "queued", jobs.c.queue > "").distinct()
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
    # Shows a job that came and went between two looks.
    newest_job_id: str | None = None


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
    waiting = {model for model in models if queues.next_batch(connection, model)}
    waiting.update(connection.scalars(_SENT))
    running = {model: age if tries == 1 else math.inf for model, age, tries in connection.execute(_RUNNING)}
    return {
        model: Work(
            model in waiting or model in running,
            running.get(model, 0),
            connection.scalar(select(func.max(jobs.c.id)).where(jobs.c.model == model)),
        )
        for model in models
    }


def mark_stopped(connection: Connection, row_ids: Collection[str]) -> None:
    connection.execute(update(workers).where(workers.c.id.in_(row_ids)).values(state="stopped"))
