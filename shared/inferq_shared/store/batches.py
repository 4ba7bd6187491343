"""Batches: validating, in_progress, finalizing, completed; or failed; or cancelling, cancelled. Then deleting."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, Self, get_args

from sqlalchemy import Connection, Row, delete, insert, select, update

from inferq_shared.errors import InferqError, key_conflict, not_found
from inferq_shared.ids import line_job_id, new_id
from inferq_shared.protocol.jobs import ENDED_BATCH_STATUSES, UNFINISHED, Json, Kind
from inferq_shared.protocol.usage import Usage
from inferq_shared.store import files, transitions, webhooks
from inferq_shared.store.paging import Page, read_page
from inferq_shared.store.schema import batches, jobs, now
from inferq_shared.store.transitions import Line

BatchStatus = Literal[
    "validating", "in_progress", "finalizing", "completed", "failed", "cancelling", "cancelled", "deleting"
]
# The kinds of job that each model takes.
Offers = dict[str, list[Kind]]

_DIGEST_CHARS = 16
_ALL_LINES_ENDED = batches.c.succeeded + batches.c.failed + batches.c.cancelled == batches.c.total
_TO_FINISH = select(batches.c.id).where(batches.c.status == "in_progress", _ALL_LINES_ENDED).limit(1)
_NEEDING_WORK = (
    select(batches)
    .where(batches.c.status.in_(("validating", "in_progress", "finalizing", "cancelling", "deleting")))
    .where((batches.c.status != "in_progress") | _ALL_LINES_ENDED)
    .order_by(batches.c.id)
)


@dataclass(frozen=True)
class NewBatch:
    owner: str
    input_file_id: str
    endpoint: str
    completion_window: str = "24h"
    metadata: Json | None = None
    webhook_url: str | None = None
    output_lifetime_s: int | None = None


@dataclass(frozen=True, kw_only=True)
class Batch(NewBatch):
    id: str
    status: BatchStatus
    output_file_id: str | None
    error_file_id: str | None
    # Why the input file was refused.
    errors: list[Json] | None
    total: int
    succeeded: int
    failed: int
    cancelled: int
    usage: Usage
    models: Offers | None
    created_at: float
    # When it entered each later status, or None.
    entered_at: dict[BatchStatus, float | None]

    @classmethod
    def from_row(cls, row: Row[*tuple[Any, ...]]) -> Self:
        values = row._asdict()
        values["usage"] = Usage(*(values[name] for name in Usage._fields))
        values["entered_at"] = {status: values[f"{status}_at"] for status in get_args(BatchStatus)[1:-1]}
        return cls(**{field.name: values[field.name] for field in fields(cls)})


def created_earlier(connection: Connection, new: NewBatch, idempotency_key: str | None) -> Batch | None:
    """The batch that this key made. Raises InferqError if it was another request."""
    query = select(batches).where(
        batches.c.idempotency_digest == _digest(idempotency_key), batches.c.owner == new.owner
    )
    if not idempotency_key or not (earlier := connection.execute(query).first()):
        return None
    if any(earlier._mapping[name] != value for name, value in vars(new).items()):
        raise key_conflict(earlier.id)
    return Batch.from_row(earlier)


def create(
    connection: Connection, new: NewBatch, idempotency_key: str | None = None, models: Offers | None = None
) -> Batch:
    """A known idempotency key gives the earlier batch."""
    if earlier := created_earlier(connection, new, idempotency_key):
        return earlier
    if files.get(connection, new.input_file_id, new.owner).purpose != "batch":
        raise InferqError("The input must be a file uploaded with the purpose 'batch'.", param="input_file_id")
    row = insert(batches).values(
        id=new_id("batch_"),
        status="validating",
        idempotency_digest=_digest(idempotency_key),
        models=models,
        **vars(new),
    )
    return Batch.from_row(connection.execute(row.returning(batches)).one())


def get(connection: Connection, batch_id: str, owner: str | None) -> Batch:
    row = connection.execute(select(batches).where(batches.c.id == batch_id)).first()
    if row is None or row.status == "deleting" or owner not in (None, row.owner):
        raise not_found("batch", batch_id)
    return Batch.from_row(row)


def page(connection: Connection, page: Page, owner: str) -> tuple[list[Batch], bool]:
    rows, more = read_page(
        connection, select(batches).where(batches.c.owner == owner, batches.c.status != "deleting"), page
    )
    return list(map(Batch.from_row, rows)), more


def needing_work(connection: Connection) -> list[Batch]:
    """The batches whose input has yet to be read, whose output is due, or that are being deleted."""
    return list(map(Batch.from_row, connection.execute(_NEEDING_WORK)))


def any_to_finish(connection: Connection) -> bool:
    return connection.scalar(_TO_FINISH) is not None


def append_lines(connection: Connection, batch: Batch, start: int, lines: Sequence[Line]) -> bool:
    """Add lines as jobs, from index `start`. False if the batch was cancelled, or another gateway added them."""
    at_start = (batches.c.id == batch.id) & (batches.c.status == "validating") & (batches.c.total == start)
    if not connection.execute(update(batches).where(at_start).values(total=start + len(lines))).rowcount:
        return False
    numbered = {line_job_id(batch.id, index): line for index, line in enumerate(lines, start)}
    transitions.submit_lines(connection, numbered, batch.id, batch.owner, batch.created_at)
    return True


def move(connection: Connection, /, batch_id: str, origin: BatchStatus, status: BatchStatus, **values: Any) -> bool:
    """Change the status, if it is still `origin`."""
    change = update(batches).where(batches.c.id == batch_id, batches.c.status == origin)
    moved = connection.execute(
        change.values({"status": status, f"{status}_at": now(), **values}).returning(batches)
    ).first()
    if moved and status in ENDED_BATCH_STATUSES:
        webhooks.enqueue(connection, moved.webhook_url, moved.owner, f"batch.{status}", batch_id)
    return moved is not None


def refuse(connection: Connection, batch_id: str, errors: list[Json]) -> None:
    """Fail a batch, unless another gateway has accepted it and begun to add its lines."""
    if not get(connection, batch_id, None).total:
        move(connection, batch_id, "validating", "failed", errors=errors)


def cancel(connection: Connection, batch_id: str, owner: str) -> tuple[Batch, list[str]]:
    """Cancel the lines that workers hold. Returns the batch and their ids. `cancel_lines` does the rest."""
    status = get(connection, batch_id, owner).status
    job_ids = []
    if status in ("validating", "in_progress") and move(connection, batch_id, status, "cancelling"):
        assigned = jobs.c.status.in_(UNFINISHED) & (jobs.c.worker_id > "") & (jobs.c.batch_id + "" == batch_id)
        job_ids = transitions.end(connection, assigned, "cancelled")
    return get(connection, batch_id, owner), job_ids


def cancel_lines(connection: Connection, done: int, limit: int, batch: Batch) -> int:
    """A slice. Returns how many lines it covered."""
    count = min(limit, batch.total - done)
    transitions.cancel_all(connection, [line_job_id(batch.id, done + n) for n in range(count)])
    return count


def close(connection: Connection, /, batch_id: str, origin: BatchStatus, **file_ids: str | None) -> None:
    """End the batch and publish its files, together. If another gateway got there first, drop the files."""
    moved = move(connection, batch_id, origin, "cancelled" if origin == "cancelling" else "completed", **file_ids)
    for file_id in filter(None, file_ids.values()):
        files.set_state(connection, file_id, "ready" if moved else "deleted")


def mark_deleted(connection: Connection, batch_id: str, owner: str) -> None:
    """Hide a batch in which nothing more will run. `erase` does the rest, and its files stay."""
    # On a full disk, a batch cannot write the files that would end it.
    if get(connection, batch_id, owner).status in ("validating", "in_progress"):
        raise InferqError("This batch has not ended. Cancel it first.", "conflict")
    connection.execute(
        update(batches).where(batches.c.id == batch_id).values(status="deleting", idempotency_digest=None)
    )


def erase(connection: Connection, _: int, limit: int, batch_id: str) -> int:
    """A slice. The batch itself goes after its last job."""
    lines = select(jobs.c.id).where(jobs.c.batch_id == batch_id).order_by(jobs.c.id).limit(limit)
    if job_ids := list(connection.scalars(lines)):
        return transitions.remove_all(connection, job_ids)
    connection.execute(delete(batches).where(batches.c.id == batch_id))
    return 0


def exists(connection: Connection, batch_id: str) -> bool:
    """Even while it is being deleted."""
    return connection.scalar(select(batches.c.id).where(batches.c.id == batch_id)) is not None


def _digest(idempotency_key: str | None) -> str | None:
    return idempotency_key and hashlib.sha256(idempotency_key.encode()).hexdigest()[:_DIGEST_CHARS]
