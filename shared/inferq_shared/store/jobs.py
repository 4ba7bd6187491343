"""Reading jobs, and every change of a job's status."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Row,
    Select,
    bindparam,
    case,
    delete,
    func,
    insert,
    select,
    tuple_,
    update,
)

from inferq_shared.broker import model_queue
from inferq_shared.errors import InferqError, not_found
from inferq_shared.jobs import UNFINISHED, Job, Json, Outcome, Status
from inferq_shared.store import outputs
from inferq_shared.store.paging import Page, read_page
from inferq_shared.store.tables import batches, event_logs, images, jobs, now, requests

# A job that takes its worker down with it must not do so for ever.
MAX_LOST_LEASES = 5

_JOB_COLUMNS = [jobs.c[field.name] for field in fields(Job)]
# A batch line goes back to being held; a single job keeps its model's queue.
_REQUEUED = {"status": "queued", "lease_expires_at": None, "queue": case((jobs.c.batch_id.is_(None), jobs.c.queue))}

# The statements that every job runs are built once: building one costs more than running it.
_GET: Select[*tuple[Any, ...]] = select(*_JOB_COLUMNS).where(jobs.c.id == bindparam("job_id"))
_INSERT = insert(jobs).returning(*_JOB_COLUMNS)
_CLAIM = (
    update(jobs)
    # `status || ''` keeps SQLite from scanning every queued job by the status index.
    .where(jobs.c.id.in_(bindparam("job_ids")), jobs.c.status + "" == "queued")
    .values(status="running", attempts=jobs.c.attempts + 1, started_at=now())
    .values(lease_expires_at=now() + bindparam("lease_s"))
    .returning(*_JOB_COLUMNS)
)
_GET_REQUESTS = select(requests).where(requests.c.job_id.in_(bindparam("job_ids")))
_UPDATE_IF_HELD = update(jobs).where(
    jobs.c.id == bindparam("job_id"), jobs.c.status == "running", jobs.c.attempts == bindparam("attempt")
)
_FINISH = _UPDATE_IF_HELD.values(finished_at=now(), lease_expires_at=None)


@dataclass(frozen=True)
class Idempotency:
    key: str
    fingerprint: str


def get(connection: Connection, job_id: str) -> Job:
    row = connection.execute(_GET, {"job_id": job_id}).first()
    if row is None:
        raise not_found("job", job_id)
    return Job(*row)


def position(connection: Connection, job: Job) -> int | None:
    """A queued job's place in its model's queue, from 1. Batch lines take turns, and have none."""
    if job.status != "queued" or job.batch_id:
        return None
    ahead = tuple_(jobs.c.priority, jobs.c.id) < (job.priority, job.id)
    query = select(func.count()).where(jobs.c.status == "queued", jobs.c.queue == model_queue(job.model), ahead)
    return connection.execute(query).scalar_one() + 1


def page(connection: Connection, /, page: Page, **filters: str | None) -> tuple[list[Job], bool]:
    wanted = [jobs.c[name] == value for name, value in filters.items() if value is not None]
    rows, more = read_page(connection, select(*_JOB_COLUMNS).where(*wanted), page)
    return [Job(*row) for row in rows], more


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


def submit(connection: Connection, values: Json, request: Json, idempotency: Idempotency | None) -> tuple[Job, bool]:
    """Store a single job. Returns it and whether it is new: a known idempotency key gives the earlier job."""
    if idempotency:
        query = select(jobs.c.id, jobs.c.fingerprint).where(jobs.c.idempotency_key == idempotency.key)
        if earlier := connection.execute(query).first():
            if earlier.fingerprint != idempotency.fingerprint:
                message = f"This Idempotency-Key was used for another request, which became {earlier.id}."
                raise InferqError(message, "idempotency_conflict")
            return get(connection, earlier.id), False
        values = {**values, "idempotency_key": idempotency.key, "fingerprint": idempotency.fingerprint}
    row = connection.execute(_INSERT, {**values, "status": "queued", "queue": model_queue(values["model"])}).one()
    connection.execute(insert(requests), {"job_id": row.id, "body": request})
    return Job(*row), True


def claim(connection: Connection, job_ids: Sequence[str], lease_s: float) -> list[tuple[Job, Json]]:
    """Start an attempt at those of the jobs that are still queued. Returns them in order, with their requests."""
    claimed = {row.id: Job(*row) for row in connection.execute(_CLAIM, {"job_ids": job_ids, "lease_s": lease_s})}
    bodies = {row.job_id: row.body for row in connection.execute(_GET_REQUESTS, {"job_ids": list(claimed)})}
    return [(claimed[job_id], bodies[job_id]) for job_id in job_ids if job_id in claimed]


def renew(connection: Connection, attempts: Collection[tuple[str, int]], lease_s: float) -> set[tuple[str, int]]:
    """Extend the leases of these (job id, attempt) pairs. Returns those that are still held."""
    held = tuple_(jobs.c.id, jobs.c.attempts).in_(attempts)
    renewal = update(jobs).where(jobs.c.status == "running", held).values(lease_expires_at=now() + lease_s)
    return {(row.id, row.attempts) for row in connection.execute(renewal.returning(jobs.c.id, jobs.c.attempts))}


def finish(connection: Connection, outcomes: Sequence[Outcome]) -> list[str]:
    """Record the outcomes of attempts that still hold their job, and refuse the rest. Returns the jobs that ended."""
    ended = []
    counts: defaultdict[str | None, Counter[str]] = defaultdict(Counter)
    for outcome in outcomes:
        job, result = outcome.job, outcome.result
        fence = {"job_id": job.id, "attempt": job.attempts}
        if not result and not outcome.error:
            connection.execute(_UPDATE_IF_HELD.values(_REQUEUED), fence)
            continue
        status = "succeeded" if result else "failed"
        values = {
            "result": result,
            "error": outcome.error,
            "tokens_per_second": outcome.tokens_per_second,
            "answer_key": outcome.answer_key,
        }
        if connection.execute(_FINISH, {**fence, **values, "status": status}).rowcount:
            ended.append(job.id)
            outputs.save(connection, outcome)
            counts[job.batch_id].update({status: 1, **_token_counts(result)})
    _count_in_batches(connection, counts)
    return ended


def cancel(connection: Connection, job_id: str) -> Job:
    _end(connection, jobs.c.id == job_id, "cancelled")
    return get(connection, job_id)


def cancel_lines(connection: Connection, batch_id: str) -> list[str]:
    return _end(connection, jobs.c.batch_id == batch_id, "cancelled")


def fail_queued(connection: Connection, model: str, error: InferqError) -> list[str]:
    return _end(connection, (jobs.c.status == "queued") & (jobs.c.model == model), "failed", error)


def has_expired_leases(connection: Connection) -> bool:
    return connection.execute(select(jobs.c.id).where(_lease_expired()).limit(1)).first() is not None


def requeue_expired(connection: Connection) -> Sequence[Row[*tuple[Any, ...]]]:
    """Take jobs back from silent workers. Returns the id, queue and priority of those that will run again."""
    error = InferqError(f"The worker died or went silent under this job {MAX_LOST_LEASES} times.", "worker_lost")
    _end(connection, _lease_expired() & (jobs.c.lost_leases + 1 >= MAX_LOST_LEASES), "failed", error)
    requeue = update(jobs).where(_lease_expired()).values({**_REQUEUED, "lost_leases": jobs.c.lost_leases + 1})
    return connection.execute(requeue.returning(jobs.c.id, jobs.c.queue, jobs.c.priority)).all()


def remove(connection: Connection, job_id: str) -> Job:
    """Delete a job in any state. A worker that holds it finds its lease gone."""
    job = get(connection, job_id)
    if job.batch_id:
        status = connection.scalar(select(batches.c.status).where(batches.c.id == job.batch_id))
        if status not in ("completed", "cancelled", "failed"):
            raise InferqError(f"This job is a line of {job.batch_id}, which has not ended.", "conflict")
    remove_where(connection, jobs.c.id == job_id)
    return job


def remove_where(connection: Connection, which: ColumnElement[bool]) -> None:
    for table in (requests, event_logs, images):
        connection.execute(delete(table).where(table.c.job_id.in_(select(jobs.c.id).where(which))))
    connection.execute(delete(jobs).where(which))


def _lease_expired() -> ColumnElement[bool]:
    return (jobs.c.status == "running") & (jobs.c.lease_expires_at < now())


def _end(
    connection: Connection, which: ColumnElement[bool], status: Status, error: InferqError | None = None
) -> list[str]:
    """End unfinished jobs from outside their worker."""
    values = {"status": status, "error": error and error.to_json(), "finished_at": now(), "lease_expires_at": None}
    ending = update(jobs).where(which, jobs.c.finished_at.is_(None)).values(values)
    rows = connection.execute(ending.returning(jobs.c.id, jobs.c.batch_id)).all()
    lines = Counter(row.batch_id for row in rows)
    _count_in_batches(connection, {batch_id: Counter({status: count}) for batch_id, count in lines.items()})
    return [row.id for row in rows]


def _token_counts(result: Json | None) -> dict[str, int]:
    if not result or "usage" not in result:
        return {}
    usage = result["usage"]
    return {
        "input_tokens": usage["prompt_tokens"],
        "cached_tokens": usage["prompt_tokens_details"]["cached_tokens"],
        "output_tokens": usage["completion_tokens"],
        "reasoning_tokens": usage["completion_tokens_details"]["reasoning_tokens"],
    }


def _count_in_batches(connection: Connection, counts: dict[str | None, Counter[str]]) -> None:
    """A batch's counters move in the transaction that ends its lines, so the two always agree."""
    for batch_id, added in counts.items():
        if batch_id:
            sums = {name: batches.c[name] + count for name, count in added.items()}
            connection.execute(update(batches).where(batches.c.id == batch_id).values(sums))
