"""Deletes what is older than the operator wants kept."""

from sqlalchemy import Connection, or_, select, update

from inferq_shared.ids import first_id_at
from inferq_shared.protocol.jobs import ENDED_BATCH_STATUSES
from inferq_shared.store import batches as batch_store
from inferq_shared.store import files as file_store
from inferq_shared.store import jobs as job_store
from inferq_shared.store.schema import batches, files, jobs, now

_JOBS_A_WRITE = 1000


def prune_some(connection: Connection, keep_s: float) -> bool:
    """One short write's worth. True if there may be more."""
    cutoff: float = connection.scalar(select(now() - keep_s)) or 0
    old = jobs.c.batch_id.is_(None) & (jobs.c.id < first_id_at("job_", cutoff)) & (jobs.c.finished_at < cutoff)
    if job_ids := list(connection.scalars(select(jobs.c.id).where(old).limit(_JOBS_A_WRITE))):
        job_store.remove_where(connection, jobs.c.id.in_(job_ids))
        return True
    ended = or_(*(batches.c[f"{status}_at"] < cutoff for status in ENDED_BATCH_STATUSES))
    if batch := connection.execute(select(batches).where(ended).limit(1)).first():
        batch_store.remove(connection, batch.id, batch.owner)
        for file_id in filter(None, (batch.output_file_id, batch.error_file_id)):
            file_store.set_state(connection, file_id, "deleted")
        return True
    unused = (files.c.state == "ready") & (files.c.created_at < cutoff)
    for column in (batches.c.input_file_id, batches.c.output_file_id, batches.c.error_file_id):
        unused &= files.c.id.not_in(select(column).where(column.is_not(None)))
    connection.execute(update(files).where(unused).values(state="deleted"))
    return False
