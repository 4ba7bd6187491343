"""What a chat job that came through the Responses API has besides its chat request."""

from collections.abc import Mapping

from sqlalchemy import Connection, bindparam, insert, select, update

from inferq_shared.errors import not_found
from inferq_shared.protocol.jobs import Job, Json
from inferq_shared.protocol.responses.ids import job_id_of, response_id_of
from inferq_shared.protocol.responses.response import ResponseRecord
from inferq_shared.store.jobs import JOB_COLUMNS
from inferq_shared.store.schema import jobs, now, responses

# How long a response that is not to be stored waits, once it has ended, for a caller who comes back for it.
_UNSTORED_KEEP_S = 600

_INSERT = insert(responses)
_OPTIONS = select(responses.c.options).where(responses.c.job_id == bindparam("job_id"))


def add(connection: Connection, records: Mapping[str, ResponseRecord | None], *, of_batch: bool) -> None:
    """By job id. A batch's lines last as long as it does, stored or not."""
    rows = [{"job_id": job_id, **record._asdict()} for job_id, record in records.items() if record]
    if rows:
        connection.execute(_INSERT, rows)
    if not of_batch and (unstored := [row["job_id"] for row in rows if row["input"] is None]):
        marking = update(responses).where(responses.c.job_id.in_(unstored))
        connection.execute(marking.values(expires_at=now() + _UNSTORED_KEEP_S))


def expired(connection: Connection, limit: int) -> list[str]:
    ended = select(jobs.c.finished_at).where(jobs.c.id == responses.c.job_id).scalar_subquery()
    query = select(responses.c.job_id).where(responses.c.expires_at < now(), ended < now() - _UNSTORED_KEEP_S)
    return list(connection.scalars(query.limit(limit)))


def exists(connection: Connection, job_id: str) -> bool:
    return connection.scalar(select(responses.c.job_id).where(responses.c.job_id == job_id)) is not None


def get_job(connection: Connection, response_id: str, owner: str) -> Job:
    """Another owner's response does not exist, and nor does one that is not to be stored."""
    stored = select(responses.c.job_id).where(responses.c.job_id == jobs.c.id, responses.c.input.is_not(None))
    query = select(*JOB_COLUMNS).where(jobs.c.id == job_id_of(response_id), stored.exists())
    if (row := connection.execute(query).first()) is None or row.owner != owner:
        raise not_found("response", response_id)
    return Job(*row)


def options(connection: Connection, job_id: str) -> Json:
    found: Json | None = connection.scalar(_OPTIONS, {"job_id": job_id})
    if found is None:
        raise not_found("response", response_id_of(job_id))
    return found


def input_items(connection: Connection, job_id: str) -> list[Json]:
    found: list[Json] | None = connection.scalar(select(responses.c.input).where(responses.c.job_id == job_id))
    if found is None:
        raise not_found("response", response_id_of(job_id))
    return found
