"""Reading jobs. transitions.py changes them."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import fields, replace
from typing import Any

from sqlalchemy import Connection, Select, Text, bindparam, case, cast, func, null, select

from inferq_shared.errors import not_found
from inferq_shared.protocol.jobs import UNFINISHED, Job, Json
from inferq_shared.store.database import Database
from inferq_shared.store.paging import Page, read_page
from inferq_shared.store.schema import jobs, now, requests

JOB_COLUMNS = [jobs.c[field.name] for field in fields(Job)]
# A page holds the results up to this size. The others are read one at a time.
_SMALL_RESULT_CHARS = 8192
_SMALL_RESULT = case((func.length(cast(jobs.c.result, Text)) <= _SMALL_RESULT_CHARS, jobs.c.result))

# The statements that every job runs are built once: building one costs more than running it.
_GET: Select[*tuple[Any, ...]] = select(*JOB_COLUMNS).where(jobs.c.id == bindparam("job_id"))
_GET_REQUESTS = select(requests).where(requests.c.job_id.in_(bindparam("job_ids")))


def get(connection: Connection, job_id: str, owner: str | None) -> Job:
    """Another owner's job does not exist. An owner of None is inferq itself."""
    row = connection.execute(_GET, {"job_id": job_id}).first()
    if row is None or owner not in (None, row.owner):
        raise not_found("job", job_id)
    return Job(*row)


def request(connection: Connection, job_id: str) -> Json | None:
    """None for a batch line that was refused, since its body is not stored."""
    return requests_of(connection, [job_id]).get(job_id)


def requests_of(connection: Connection, job_ids: list[str]) -> dict[str, Json]:
    return {row.job_id: row.body for row in connection.execute(_GET_REQUESTS, {"job_ids": job_ids})}


def count_unfinished(connection: Connection, owner: str) -> int:
    return connection.execute(
        select(func.count()).where(jobs.c.status.in_(UNFINISHED), jobs.c.owner == owner)
    ).scalar_one()


def unfinished_among(connection: Connection, job_ids: Collection[str]) -> set[str]:
    rows = connection.execute(select(jobs.c.id, jobs.c.status).where(jobs.c.id.in_(job_ids)))
    return {row.id for row in rows if row.status in UNFINISHED}


def results_by_answer_key(
    connection: Connection, keys: Collection[str], max_age_s: float, batch_id: str | None
) -> dict[str | None, Json]:
    """Results that are recent, or of the same batch."""
    recent = jobs.c.finished_at > now() - max_age_s
    usable = recent | (jobs.c.batch_id == batch_id) if batch_id else recent
    rows = connection.execute(select(jobs.c.answer_key, jobs.c.result).where(jobs.c.answer_key.in_(keys), usable))
    return {row.answer_key: row.result for row in rows}


def page(connection: Connection, /, page: Page, brief: bool = False, **filters: str | None) -> tuple[list[Job], bool]:
    """Brief jobs come without their results. The others lack the large ones, which `with_results` adds."""
    given = {name: value for name, value in filters.items() if value is not None}
    # Only the most selective filter may use an index: SQLite, which keeps no statistics, would guess.
    selective = next((name for name in ("status", "model", "kind") if name in given), "")
    indexed = {"batch_id"} if "batch_id" in given else {"owner", selective}
    wanted = [(jobs.c[name] if name in indexed else jobs.c[name] + "") == value for name, value in given.items()]
    columns = [(null() if brief else _SMALL_RESULT) if column is jobs.c.result else column for column in JOB_COLUMNS]
    rows, more = read_page(connection, select(*columns).where(*wanted), page)
    return [Job(*row) for row in rows], more


def lacks_result(job: Job) -> bool:
    return job.status == "succeeded" and job.result is None


def with_results(database: Database, found: Iterable[Job]) -> Iterator[Job]:
    """Holds one large result at a time. A job that has been deleted meanwhile is left out."""
    for job in found:
        if not lacks_result(job):
            yield job
        elif result := database.read(_result, job.id):
            yield replace(job, result=result)


def _result(connection: Connection, job_id: str) -> Json | None:
    result: Json | None = connection.scalar(select(jobs.c.result).where(jobs.c.id == job_id))
    return result
