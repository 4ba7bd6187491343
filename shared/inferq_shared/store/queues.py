"""Which Celery queue each waiting job has been sent to."""

from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import Connection, Row, bindparam, func, select, update

from inferq_shared.protocol.jobs import UNFINISHED
from inferq_shared.protocol.queues import model_queue
from inferq_shared.store.schema import batches, jobs, now

_COUNT_LINES = select(func.count()).where(jobs.c.status.in_(UNFINISHED), jobs.c.queue == bindparam("queue"))
_HELD_BACK = (jobs.c.status == "queued") & jobs.c.queue.is_(None) & (jobs.c.model == bindparam("model"))
_NEXT_BATCH = (
    select(batches.c.id)
    .where(batches.c.status == "in_progress", select(1).where(_HELD_BACK, jobs.c.batch_id == batches.c.id).exists())
    .order_by(batches.c.fed_at, batches.c.id)
    .limit(1)
)
_NEXT_LINES = (
    select(jobs.c.id)
    .where(_HELD_BACK, jobs.c.batch_id == bindparam("batch_id"))
    .order_by(jobs.c.rank)
    .limit(bindparam("limit"))
)


def count_lines(connection: Connection, queue: str) -> int:
    """The batch lines that a worker has been sent and has not finished."""
    return connection.execute(_COUNT_LINES, {"queue": queue}).scalar_one()


def next_batch(connection: Connection, model: str) -> str | None:
    """The batch whose turn it is, of those that have lines held back for this model."""
    return connection.execute(_NEXT_BATCH, {"model": model}).scalar()


def has_waiting(connection: Connection, model: str) -> bool:
    """Whether the model has single jobs queued, or batch lines held back."""
    single = select(1).where(jobs.c.status == "queued", jobs.c.queue == model_queue(model)).limit(1)
    return bool(connection.scalar(single) or next_batch(connection, model))


def assign_run(connection: Connection, batch_id: str, model: str, queue: str, limit: int) -> list[str]:
    """Give a queue the batch's next lines in prompt order."""
    job_ids = list(connection.scalars(_NEXT_LINES, {"model": model, "batch_id": batch_id, "limit": limit}))
    connection.execute(update(jobs).where(jobs.c.id.in_(job_ids)).values(queue=queue))
    connection.execute(update(batches).where(batches.c.id == batch_id).values(fed_at=now()))
    return job_ids


def hold_back(connection: Connection, queue: str, job_ids: Collection[str]) -> None:
    """Undo `assign_run` for lines that never reached their worker."""
    lost = (jobs.c.status == "queued") & (jobs.c.queue == queue)
    connection.execute(update(jobs).where(lost, jobs.c.id.in_(job_ids)).values(queue=None))


def backlogs(connection: Connection) -> Sequence[Row[*tuple[Any, ...]]]:
    """For each queue: its name, how many jobs should be in it, and the oldest of them."""
    summary = select(jobs.c.queue, func.count(), func.min(jobs.c.id)).group_by(jobs.c.queue)
    # A range, unlike IS NOT NULL, skips the held-back lines in the index.
    return connection.execute(summary.where(jobs.c.status == "queued", jobs.c.queue > "")).all()


def waiting(connection: Connection, queue: str) -> Sequence[Row[*tuple[Any, ...]]]:
    """The id, priority and attempts of the jobs that should be in a queue, first to last."""
    query = select(jobs.c.id, jobs.c.priority, jobs.c.attempts).where(jobs.c.status == "queued", jobs.c.queue == queue)
    return connection.execute(query.order_by(jobs.c.priority, jobs.c.id)).all()
