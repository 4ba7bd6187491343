"""Deletes what is older than the operator, or its caller, wants kept."""

from sqlalchemy import Connection, or_, select, update

from inferq_shared.ids import first_id_at
from inferq_shared.protocol.jobs import ENDED_BATCH_STATUSES
from inferq_shared.store import batches as batch_store
from inferq_shared.store import files as file_store
from inferq_shared.store import responses, transitions
from inferq_shared.store.schema import batches, files, jobs, now


def remove_unstored(connection: Connection, _: int, limit: int) -> int:
    """A slice of the responses that were not to be stored, and that no gateway deleted as it answered."""
    return transitions.remove_all(connection, responses.expired(connection, limit))


def prune_some(connection: Connection, _: int, limit: int, keep_s: float) -> int:
    """A slice. Batches and files are only marked as deleted."""
    cutoff: float = connection.scalar(select(now() - keep_s)) or 0
    old = jobs.c.batch_id.is_(None) & (jobs.c.id < first_id_at("job_", cutoff)) & (jobs.c.finished_at < cutoff)
    if job_ids := list(connection.scalars(select(jobs.c.id).where(old).limit(limit))):
        return transitions.remove_all(connection, job_ids)
    ended = or_(*(batches.c[f"{status}_at"] < cutoff for status in ENDED_BATCH_STATUSES))
    if batch := connection.execute(
        select(batches).where(ended, batches.c.status.in_(ENDED_BATCH_STATUSES)).limit(1)
    ).first():
        batch_store.mark_deleted(connection, batch.id, batch.owner)
        for file_id in filter(None, (batch.output_file_id, batch.error_file_id)):
            file_store.set_state(connection, file_id, "deleted")
        return 1
    unused = (files.c.state == "ready") & (files.c.created_at < cutoff)
    for column in (batches.c.input_file_id, batches.c.output_file_id, batches.c.error_file_id):
        unused &= files.c.id.not_in(select(column).where(column.is_not(None)))
    connection.execute(update(files).where(unused).values(state="deleted"))
    return 0
