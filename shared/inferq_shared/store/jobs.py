"""Reading jobs, and every change of a job's status."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Select,
    bindparam,
    case,
    delete,
    func,
    insert,
    null,
    select,
    tuple_,
    update,
)

from inferq_shared.errors import InferqError, key_conflict, not_found
from inferq_shared.protocol.jobs import (
    BATCH_PRIORITY,
    ENDED_BATCH_STATUSES,
    UNFINISHED,
    Job,
    Json,
    Kind,
    Outcome,
    Status,
)
from inferq_shared.protocol.queues import model_queue
from inferq_shared.store import outputs, webhooks
from inferq_shared.store.counters import Increments
from inferq_shared.store.paging import Page, read_page
from inferq_shared.store.schema import batches, event_logs, images, jobs, now, requests

# A job fails once this many workers have died while it ran alone.
MAX_CRASHES = 3

_JOB_COLUMNS = [jobs.c[field.name] for field in fields(Job)]
# A result can hold many megabytes of images.
_BRIEF_COLUMNS = [null() if column is jobs.c.result else column for column in _JOB_COLUMNS]
# A batch line goes back to being held; a single job keeps its model's queue.
_REQUEUED = {
    "status": "queued",
    "lease_expires_at": None,
    "running_alone": False,
    "queue": case((jobs.c.batch_id.is_(None), jobs.c.queue)),
}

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


@dataclass(frozen=True)
class Line:
    """A line of a batch: a request to run, or the reason that it cannot."""

    custom_id: str
    rank: int
    kind: Kind
    model: str = ""
    request: Json | None = None
    error: Json | None = None


def get(connection: Connection, job_id: str, owner: str | None) -> Job:
    """Another owner's job does not exist. An owner of None is inferq itself."""
    row = connection.execute(_GET, {"job_id": job_id}).first()
    if row is None or owner not in (None, row.owner):
        raise not_found("job", job_id)
    return Job(*row)


def request(connection: Connection, job_id: str) -> Json | None:
    """None for a batch line that was refused, since its body is not stored."""
    row = connection.execute(_GET_REQUESTS, {"job_ids": [job_id]}).first()
    return row.body if row else None


def count_unfinished(connection: Connection, owner: str) -> int:
    return connection.execute(
        select(func.count()).where(jobs.c.status.in_(UNFINISHED), jobs.c.owner == owner)
    ).scalar_one()


def position(connection: Connection, job: Job) -> int | None:
    """A queued job's place in its model's queue, from 1. Batch lines take turns, and have none."""
    if job.status != "queued" or job.batch_id:
        return None
    ahead = tuple_(jobs.c.priority, jobs.c.id) < (job.priority, job.id)
    query = select(func.count()).where(jobs.c.status == "queued", jobs.c.queue == model_queue(job.model), ahead)
    return connection.execute(query).scalar_one() + 1


def page(connection: Connection, /, page: Page, brief: bool = False, **filters: str | None) -> tuple[list[Job], bool]:
    """Brief jobs come without their results."""
    given = {name: value for name, value in filters.items() if value is not None}
    # Only the most selective filter may use an index: SQLite, which keeps no statistics, would guess.
    indexed = (
        {"batch_id"}
        if "batch_id" in given
        else {"owner", next((n for n in ("status", "model", "kind") if n in given), "")}
    )
    wanted = [(jobs.c[name] if name in indexed else jobs.c[name] + "") == value for name, value in given.items()]
    rows, more = read_page(connection, select(*(_BRIEF_COLUMNS if brief else _JOB_COLUMNS)).where(*wanted), page)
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
        query = select(jobs.c.id, jobs.c.fingerprint).where(
            jobs.c.idempotency_key == idempotency.key, jobs.c.owner == values["owner"]
        )
        if earlier := connection.execute(query).first():
            if earlier.fingerprint != idempotency.fingerprint:
                raise key_conflict(earlier.id)
            return get(connection, earlier.id, None), False
        values = {**values, "idempotency_key": idempotency.key, "fingerprint": idempotency.fingerprint}
    row = connection.execute(_INSERT, {**values, "status": "queued", "queue": model_queue(values["model"])}).one()
    connection.execute(insert(requests), {"job_id": row.id, "body": request})
    return Job(*row), True


def submit_lines(
    connection: Connection, lines: Mapping[str, Line], batch_id: str, owner: str, created_at: float
) -> None:
    """Store a batch's lines, by job id. Those that were refused end at once, and count as failed jobs do."""
    new = insert(jobs).values(priority=BATCH_PRIORITY, batch_id=batch_id, owner=owner, created_at=created_at)

    def rows(refused: bool) -> list[Json]:
        return [
            {"id": job_id, **{name: getattr(line, name) for name in ("custom_id", "rank", "kind", "model", "error")}}
            for job_id, line in lines.items()
            if bool(line.error) == refused
        ]

    if queued := rows(refused=False):
        connection.execute(new.values(status="queued"), queued)
        connection.execute(
            insert(requests), [{"job_id": row["id"], "body": lines[row["id"]].request} for row in queued]
        )
    if failed := rows(refused=True):
        connection.execute(new.values(status="failed", finished_at=now()), failed)
        increments = Increments()
        for row in failed:
            increments.add_ending(row["model"], batch_id, "failed", row["error"])
        increments.save(connection)


def claim(connection: Connection, job_ids: Sequence[str], lease_s: float) -> list[tuple[Job, Json] | None]:
    """Start an attempt at each job that is still queued. Returns, for each id, the job and its request, or None."""
    claimed = {row.id: Job(*row) for row in connection.execute(_CLAIM, {"job_ids": job_ids, "lease_s": lease_s})}
    bodies = {row.job_id: row.body for row in connection.execute(_GET_REQUESTS, {"job_ids": list(claimed)})}
    return [(claimed.pop(job_id), bodies[job_id]) if job_id in claimed else None for job_id in job_ids]


def renew(connection: Connection, attempts: Collection[tuple[str, int]], lease_s: float) -> set[tuple[str, int]]:
    """Extend the leases of these (job id, attempt) pairs. Returns those that are still held."""
    held = tuple_(jobs.c.id, jobs.c.attempts).in_(attempts)
    renewal = update(jobs).where(jobs.c.status == "running", held).values(lease_expires_at=now() + lease_s)
    return {(row.id, row.attempts) for row in connection.execute(renewal.returning(jobs.c.id, jobs.c.attempts))}


def mark_running_alone(connection: Connection, job: Job) -> None:
    connection.execute(_UPDATE_IF_HELD.values(running_alone=True), {"job_id": job.id, "attempt": job.attempts})


def finish(connection: Connection, outcomes: Sequence[Outcome]) -> list[bool]:
    """Record the outcomes of attempts that still hold their job, and refuse the rest. Returns whether each ended."""
    ended, increments = [False] * len(outcomes), Increments()
    for index, outcome in enumerate(outcomes):
        job, result = outcome.job, outcome.result
        fence = {"job_id": job.id, "attempt": job.attempts}
        if not result and not outcome.error:
            connection.execute(_UPDATE_IF_HELD.values(_REQUEUED), fence)
            continue
        status = "succeeded" if result else "failed"
        values = {name: getattr(outcome, name) for name in ("result", "error", "tokens_per_second", "answer_key")}
        if connection.execute(_FINISH, {**fence, **values, "status": status}).rowcount:
            ended[index] = True
            outputs.save(connection, outcome)
            webhooks.enqueue(connection, job.webhook_url, job.owner, f"job.{status}", job.id)
            increments.add_outcome(outcome)
    increments.save(connection)
    return ended


def cancel(connection: Connection, job_id: str, owner: str) -> Job:
    _end(connection, (jobs.c.id == job_id) & (jobs.c.owner == owner), "cancelled")
    return get(connection, job_id, owner)


def cancel_lines(connection: Connection, batch_id: str) -> list[str]:
    return _end(connection, jobs.c.batch_id == batch_id, "cancelled")


def fail_queued(connection: Connection, model: str, error: InferqError) -> list[str]:
    return _end(connection, (jobs.c.status == "queued") & (jobs.c.model == model), "failed", error)


def has_expired_leases(connection: Connection) -> bool:
    return connection.execute(select(jobs.c.id).where(_lease_expired()).limit(1)).first() is not None


def extend_expired(connection: Connection, seconds: float) -> None:
    connection.execute(update(jobs).where(_lease_expired()).values(lease_expires_at=now() + seconds))


def requeue_expired(connection: Connection) -> list[tuple[str, str | None]]:
    """Take jobs back from silent workers. Returns the id and queue of those that will run again."""
    error = InferqError(f"The worker died or hung {MAX_CRASHES} times while it ran only this job.", "worker_lost")
    crashes = jobs.c.crashes + case((jobs.c.running_alone, 1), else_=0)
    _end(connection, _lease_expired() & (crashes >= MAX_CRASHES), "failed", error)
    requeue = (
        update(jobs)
        .where(_lease_expired())
        .values({**_REQUEUED, "lost_leases": jobs.c.lost_leases + 1, "crashes": crashes})
    )
    return [(row.id, row.queue) for row in connection.execute(requeue.returning(jobs.c.id, jobs.c.queue))]


def remove(connection: Connection, job_id: str, owner: str) -> Job:
    """Delete a job in any state. A worker that holds it finds its lease gone."""
    job = get(connection, job_id, owner)
    if job.batch_id:
        status = connection.scalar(select(batches.c.status).where(batches.c.id == job.batch_id))
        if status not in ENDED_BATCH_STATUSES:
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
    error_json = error.to_json() if error else None
    values = {"status": status, "error": error_json, "finished_at": now(), "lease_expires_at": None}
    ending = update(jobs).where(which, jobs.c.finished_at.is_(None)).values(values)
    rows = connection.execute(ending.returning(*jobs.c["id", "model", "batch_id", "owner", "webhook_url"])).all()
    increments = Increments()
    for row in rows:
        increments.add_ending(row.model, row.batch_id, status, error_json)
        webhooks.enqueue(connection, row.webhook_url, row.owner, f"job.{status}", row.id)
    increments.save(connection)
    return [row.id for row in rows]
