"""Batches: validating, in_progress, finalizing, completed; or failed; or cancelling, cancelled."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Row, delete, insert, select, update

from inferq_shared.errors import InferqError, key_conflict, not_found
from inferq_shared.ids import line_job_id, new_id
from inferq_shared.jobs import BATCH_PRIORITY, ENDED_BATCH_STATUSES, Json
from inferq_shared.requests import Kind
from inferq_shared.store import files, jobs, tables, webhooks
from inferq_shared.store.paging import Page, read_page
from inferq_shared.store.tables import batches, now

Batch = Row[*tuple[Any, ...]]

_ALL_LINES_ENDED = batches.c.succeeded + batches.c.failed + batches.c.cancelled == batches.c.total
_NEEDING_FILE_WORK = (
    select(batches)
    .where(batches.c.status.in_(("validating", "in_progress", "finalizing", "cancelling")))
    .where((batches.c.status != "in_progress") | _ALL_LINES_ENDED)
    .order_by(batches.c.id)
)


@dataclass(frozen=True)
class Line:
    """A line of the input: a request to run, or the reason that it cannot."""

    custom_id: str
    rank: int
    kind: Kind
    model: str = ""
    request: Json | None = None
    error: Json | None = None


def create(
    connection: Connection, /, input_file_id: str, owner: str, idempotency_key: str | None = None, **values: Any
) -> Batch:
    """A known idempotency key gives the earlier batch. The key's digest is kept as the random part of the id."""
    batch_id = new_id("batch_")
    values |= {"input_file_id": input_file_id, "owner": owner}
    if idempotency_key:
        digest = hashlib.sha256(idempotency_key.encode()).hexdigest()[:16]
        batch_id = batch_id[: -len(digest)] + digest
        query = select(batches).where(batches.c.owner == owner, batches.c.id.endswith(digest))
        if earlier := connection.execute(query).first():
            if any(earlier._mapping[name] != value for name, value in values.items()):
                raise key_conflict(earlier.id)
            return earlier
    if files.get(connection, input_file_id, owner).purpose != "batch":
        raise InferqError("The input must be a file uploaded with the purpose 'batch'.", param="input_file_id")
    new = insert(batches).values(id=batch_id, status="validating", **values)
    return connection.execute(new.returning(batches)).one()


def get(connection: Connection, batch_id: str, owner: str | None) -> Batch:
    batch = connection.execute(select(batches).where(batches.c.id == batch_id)).first()
    if batch is None or owner not in (None, batch.owner):
        raise not_found("batch", batch_id)
    return batch


def page(connection: Connection, page: Page, owner: str) -> tuple[list[Batch], bool]:
    return read_page(connection, select(batches).where(batches.c.owner == owner), page)


def needing_file_work(connection: Connection) -> Sequence[Batch]:
    """The batches whose input has yet to be read, or whose output is due."""
    return connection.execute(_NEEDING_FILE_WORK).all()


def append_lines(connection: Connection, batch: Batch, start: int, lines: Sequence[Line]) -> bool:
    """Add lines as jobs, from index `start`. False if the batch was cancelled, or another gateway added them."""
    failed = sum(line.error is not None for line in lines)
    at_start = (batches.c.id == batch.id) & (batches.c.status == "validating") & (batches.c.total == start)
    counts = update(batches).where(at_start).values(total=start + len(lines), failed=batches.c.failed + failed)
    if not connection.execute(counts).rowcount:
        return False
    common = {"priority": BATCH_PRIORITY, "batch_id": batch.id, "owner": batch.owner}
    numbered = {line_job_id(batch.id, index): line for index, line in enumerate(lines, start)}
    rows = [
        {
            **common,
            "id": job_id,
            "custom_id": line.custom_id,
            "rank": line.rank,
            "kind": line.kind,
            "model": line.model,
            "status": "failed" if line.error else "queued",
            "error": line.error,
            "finished_at": batch.created_at if line.error else None,
        }
        for job_id, line in numbered.items()
    ]
    connection.execute(insert(tables.jobs).values(created_at=batch.created_at), rows)
    if bodies := [{"job_id": job_id, "body": line.request} for job_id, line in numbered.items() if not line.error]:
        connection.execute(insert(tables.requests), bodies)
    return True


def move(connection: Connection, /, batch_id: str, origin: str, status: str, **values: Any) -> bool:
    """Change the status, if it is still `origin`."""
    change = update(batches).where(batches.c.id == batch_id, batches.c.status == origin)
    moved = connection.execute(
        change.values({"status": status, f"{status}_at": now(), **values}).returning(batches)
    ).first()
    if moved and status in ENDED_BATCH_STATUSES:
        webhooks.owe(connection, moved.webhook_url, moved.owner, f"batch.{status}", batch_id)
    return moved is not None


def refuse(connection: Connection, batch_id: str, errors: list[Json]) -> None:
    """Fail a batch, unless another gateway has accepted it and begun to add its lines."""
    if not get(connection, batch_id, None).total:
        move(connection, batch_id, "validating", "failed", errors=errors)


def cancel(connection: Connection, batch_id: str, owner: str) -> tuple[Batch, list[str]]:
    """Cancel the unfinished lines. Returns the batch and their job ids."""
    status = get(connection, batch_id, owner).status
    job_ids = []
    if status in ("validating", "in_progress") and move(connection, batch_id, status, "cancelling"):
        job_ids = jobs.cancel_lines(connection, batch_id)
    return get(connection, batch_id, owner), job_ids


def close(connection: Connection, /, batch_id: str, origin: str, **file_ids: str | None) -> None:
    """End the batch and publish its files, together. If another gateway got there first, drop the files."""
    moved = move(connection, batch_id, origin, "cancelled" if origin == "cancelling" else "completed", **file_ids)
    for file_id in filter(None, file_ids.values()):
        files.set_state(connection, file_id, "ready" if moved else "deleted")


def remove(connection: Connection, batch_id: str, owner: str) -> None:
    """Delete an ended batch and its jobs. Its files stay."""
    if get(connection, batch_id, owner).status not in ENDED_BATCH_STATUSES:
        raise InferqError("This batch has not ended. Cancel it first.", "conflict")
    jobs.remove_where(connection, tables.jobs.c.batch_id == batch_id)
    connection.execute(delete(batches).where(batches.c.id == batch_id))
