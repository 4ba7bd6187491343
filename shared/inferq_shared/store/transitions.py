"""Every change of a job's status."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, bindparam, delete, insert, select, tuple_, update

from inferq_shared.errors import InferqError, key_conflict
from inferq_shared.protocol.jobs import (
    BATCH_PRIORITY,
    DEFAULT_PRIORITY,
    ENDED_BATCH_STATUSES,
    Job,
    Json,
    Kind,
    Outcome,
    Status,
)
from inferq_shared.protocol.responses.response import ResponseRecord
from inferq_shared.store import outputs, responses, webhooks
from inferq_shared.store.counters import Increments
from inferq_shared.store.jobs import JOB_COLUMNS, get, requests_of
from inferq_shared.store.queues import held_back
from inferq_shared.store.schema import OF_A_JOB, batches, jobs, now, requests
from inferq_shared.store.suspects import MAX_SOLO_CRASHES, Suspicion, after_loss

# A job with a large request takes as much of a worker as several jobs do, which bounds the worker's memory.
_BYTES_A_WIDTH = 4 * 2**20
_SUSPICION = jobs.c[Suspicion._fields]
_REQUEUED = {"status": "queued", "worker_id": None, "lease_expires_at": None, "suspect_started": False}

# `status || ''` keeps SQLite from scanning by the status index.
_BY_IDS = jobs.c.id.in_(bindparam("job_ids"))
_INSERT = insert(jobs).values(status="queued").returning(*JOB_COLUMNS)
_CLAIM = (
    update(jobs)
    .where(_BY_IDS, jobs.c.status + "" == "queued", jobs.c.worker_id + "" == bindparam("claimant"))
    .values(status="running", attempts=jobs.c.attempts + 1, started_at=now())
    .values(lease_expires_at=now() + bindparam("lease_s"))
    .returning(*JOB_COLUMNS, *_SUSPICION)
)
_RUNNING_ATTEMPTS = select(jobs.c.id, jobs.c.attempts).where(_BY_IDS, jobs.c.status + "" == "running").with_for_update()
_UPDATE = update(jobs).where(jobs.c.id == bindparam("job_id"))
_FINISH = _UPDATE.values(finished_at=now(), lease_expires_at=None)


class Idempotency(NamedTuple):
    key: str
    fingerprint: str


@dataclass(frozen=True)
class NewJob:
    id: str
    owner: str
    kind: Kind
    model: str
    request: Json
    priority: int = DEFAULT_PRIORITY
    width: int = 1
    timeout_s: float | None = None
    metadata: Json | None = None
    webhook_url: str | None = None
    wait_for_model: bool = True
    idempotency: Idempotency | None = None
    response: ResponseRecord | None = None


@dataclass(frozen=True)
class Line:
    """A line of a batch: a request to run, or the reason that it cannot."""

    custom_id: str
    rank: int
    kind: Kind
    model: str = ""
    request: Json | None = None
    width: int = 1
    error: Json | None = None
    response: ResponseRecord | None = None


class Claim(NamedTuple):
    job: Job
    request: Json
    suspicion: Suspicion


def width_for(slots: int, request_bytes: int) -> int:
    return max(slots, request_bytes // _BYTES_A_WIDTH)


def submitted_earlier(connection: Connection, owner: str, idempotency: Idempotency) -> Job | None:
    """The job that this key made. Raises InferqError if it was another request."""
    query = select(jobs.c.id, jobs.c.fingerprint).where(
        jobs.c.idempotency_key == idempotency.key, jobs.c.owner == owner
    )
    if not (earlier := connection.execute(query).first()):
        return None
    if earlier.fingerprint != idempotency.fingerprint:
        raise key_conflict(earlier.id)
    return get(connection, earlier.id, None)


def submit(connection: Connection, new_jobs: Sequence[NewJob]) -> list[Job]:
    """Store single jobs. A known idempotency key gives the earlier job."""
    known: set[tuple[str, str]] = set()
    if keys := [new.idempotency.key for new in new_jobs if new.idempotency]:
        query = select(jobs.c.owner, jobs.c.idempotency_key).where(jobs.c.idempotency_key.in_(keys))
        known = {(owner, key) for owner, key in connection.execute(query)}
    rows, bodies = [], []
    for new in new_jobs:
        key, fingerprint = new.idempotency or (None, None)
        if (new.owner, key) not in known:
            values = {name: value for name, value in vars(new).items() if name in jobs.c}
            rows.append({**values, "idempotency_key": key, "fingerprint": fingerprint})
            bodies.append({"job_id": new.id, "body": new.request})
            known.update([(new.owner, key)] if key else ())
    stored = {}
    if rows:
        stored = {row.id: Job(*row) for row in connection.execute(_INSERT, rows)}
        connection.execute(insert(requests), bodies)
        responses.add(connection, {new.id: new.response for new in new_jobs if new.id in stored}, of_batch=False)
    found = (
        stored.get(n.id) or (n.idempotency and submitted_earlier(connection, n.owner, n.idempotency)) for n in new_jobs
    )
    return [job for job in found if job]


def submit_lines(
    connection: Connection, lines: Mapping[str, Line], batch_id: str, owner: str, created_at: float
) -> None:
    """Store a batch's lines, by job id. Those that were refused end at once, and count as failed jobs do."""
    new = insert(jobs).values(priority=BATCH_PRIORITY, batch_id=batch_id, owner=owner, created_at=created_at)
    rows = [{"id": job_id, **{n: v for n, v in vars(line).items() if n in jobs.c}} for job_id, line in lines.items()]
    if queued := [row for row in rows if not row["error"]]:
        connection.execute(new.values(status="queued"), queued)
        connection.execute(insert(requests), [{"job_id": r["id"], "body": lines[r["id"]].request} for r in queued])
        responses.add(connection, {job_id: line.response for job_id, line in lines.items()}, of_batch=True)
    if failed := [row for row in rows if row["error"]]:
        connection.execute(new.values(status="failed", finished_at=now()), failed)
        increments = Increments()
        for row in failed:
            increments.add_ending(row["model"], batch_id, "failed", row["error"])
        increments.save(connection)


def claim(connection: Connection, job_ids: Sequence[str], worker_id: str, lease_s: float) -> list[Claim | None]:
    """Start an attempt at each job that is still queued for this worker. Gives None for the others."""
    rows = {
        r.id: r for r in connection.execute(_CLAIM, {"job_ids": job_ids, "claimant": worker_id, "lease_s": lease_s})
    }
    bodies, split = requests_of(connection, list(rows)), len(JOB_COLUMNS)
    claims = {key: Claim(Job(*row[:split]), bodies[key], Suspicion(*row[split:])) for key, row in rows.items()}
    return [claims.pop(job_id, None) for job_id in job_ids]


def renew(connection: Connection, attempts: Collection[tuple[str, int]], lease_s: float) -> set[tuple[str, int]]:
    """Extend the leases of these (job id, attempt) pairs. Returns those that are still held."""
    renewal = update(jobs).where(_held(attempts)).values(lease_expires_at=now() + lease_s)
    return {(row.id, row.attempts) for row in connection.execute(renewal.returning(jobs.c.id, jobs.c.attempts))}


def mark_suspects_started(connection: Connection, attempts: Collection[tuple[str, int]]) -> None:
    connection.execute(update(jobs).where(_held(attempts)).values(suspect_started=True))


def restore_suspicion(connection: Connection, at_claim: Mapping[str, Suspicion]) -> None:
    """For a worker that lost these jobs' leases and is alive after all, as when it was suspended."""
    rows = [{"job_id": job_id, **suspicion._asdict()} for job_id, suspicion in at_claim.items()]
    connection.execute(_UPDATE.where(jobs.c.finished_at.is_(None)), rows)


def finish(connection: Connection, outcomes: Sequence[Outcome]) -> list[bool]:
    """Record the outcomes of attempts that still hold their job, and refuse the rest. Returns whether each ended."""
    found = connection.execute(_RUNNING_ATTEMPTS, {"job_ids": [outcome.job.id for outcome in outcomes]})
    held = {(row.id, row.attempts) for row in found}
    ended, requeued = [], []
    for outcome in outcomes:
        holds = (fence := (outcome.job.id, outcome.job.attempts)) in held
        held.discard(fence)
        ended.append(holds and bool(outcome.result or outcome.error))
        if holds and not ended[-1]:
            requeued.append({"job_id": outcome.job.id})
    if requeued:
        connection.execute(_UPDATE.values(_REQUEUED), requeued)
    if endings := [outcome for outcome, ends in zip(outcomes, ended, strict=True) if ends]:
        _store_endings(connection, endings)
    return ended


def cancel(connection: Connection, job_id: str, owner: str) -> Job:
    end(connection, (jobs.c.id == job_id) & (jobs.c.owner == owner), "cancelled")
    return get(connection, job_id, owner)


def cancel_all(connection: Connection, job_ids: Collection[str]) -> int:
    return len(end(connection, jobs.c.id.in_(job_ids), "cancelled"))


def unwilling_to_wait(connection: Connection, model: str, min_age_s: float) -> list[str]:
    """The queued jobs that should fail if their model cannot be loaded."""
    singles = held_back(model) & (jobs.c.priority < BATCH_PRIORITY)
    query = select(jobs.c.id).where(singles, ~jobs.c.wait_for_model, jobs.c.created_at < now() - min_age_s)
    return list(connection.scalars(query.limit(1000)))


def fail_queued(connection: Connection, job_ids: Collection[str], error: InferqError) -> list[str]:
    return end(connection, jobs.c.id.in_(job_ids) & (jobs.c.status + "" == "queued"), "failed", error)


def let_wait(connection: Connection, job_id: str) -> None:
    connection.execute(_UPDATE.values(wait_for_model=True), {"job_id": job_id})


def has_expired_leases(connection: Connection) -> bool:
    return connection.execute(select(jobs.c.id).where(_lease_expired()).limit(1)).first() is not None


def extend_expired(connection: Connection, seconds: float) -> None:
    connection.execute(update(jobs).where(_lease_expired()).values(lease_expires_at=now() + seconds))


def requeue_expired(connection: Connection, crashed: bool = True) -> int:
    """Take jobs back from silent workers. Returns their number."""
    silent = set(connection.scalars(select(jobs.c.worker_id).where(_lease_expired())))
    return sum(requeue_from(connection, worker_id, crashed) for worker_id in silent)


def requeue_from(connection: Connection, worker_id: str | None, crashed: bool) -> int:
    """Take back all that a lost worker was running. Returns the number of jobs."""
    running = (jobs.c.status == "running") & (jobs.c.worker_id == worker_id)
    if not (
        held := {
            row.id: Suspicion(*row[1:]) for row in connection.execute(select(jobs.c.id, *_SUSPICION).where(running))
        }
    ):
        return 0
    judged = dict(zip(held, after_loss(list(held.values()), crashed), strict=True))
    requeue = _UPDATE.values({name: value for name, value in _REQUEUED.items() if name not in Suspicion._fields})
    connection.execute(requeue, [{"job_id": job_id, **suspicion._asdict()} for job_id, suspicion in judged.items()])
    if guilty := [job_id for job_id, suspicion in judged.items() if suspicion.solo_crashes >= MAX_SOLO_CRASHES]:
        message = f"The worker died or hung {MAX_SOLO_CRASHES} times while it ran only this job."
        fail_queued(connection, guilty, InferqError(message, "worker_lost"))
    return len(held)


def remove(connection: Connection, job_id: str, owner: str) -> Job:
    """Delete a job in any state. A worker that holds it finds its lease gone."""
    job = get(connection, job_id, owner)
    if job.batch_id:
        status = connection.scalar(select(batches.c.status).where(batches.c.id == job.batch_id))
        if status not in ENDED_BATCH_STATUSES:
            raise InferqError(f"This job is a line of {job.batch_id}, which has not ended.", "conflict")
    remove_all(connection, [job_id])
    return job


def remove_all(connection: Connection, job_ids: Collection[str]) -> int:
    for table in OF_A_JOB:
        connection.execute(delete(table).where(table.c.job_id.in_(job_ids)))
    return connection.execute(delete(jobs).where(jobs.c.id.in_(job_ids))).rowcount


def end(
    connection: Connection, which: ColumnElement[bool], status: Status, error: InferqError | None = None
) -> list[str]:
    """End unfinished jobs from outside their worker. Returns their ids."""
    error_json = error.to_json() if error else None
    values = {"status": status, "error": error_json, "finished_at": now(), "lease_expires_at": None}
    ending = update(jobs).where(which, jobs.c.finished_at.is_(None)).values(values)
    rows = connection.execute(ending.returning(*jobs.c["id", "model", "batch_id", "owner", "webhook_url"])).all()
    increments = Increments()
    for row in rows:
        increments.add_ending(row.model, row.batch_id, status, error_json)
        webhooks.enqueue_for_job(connection, row.webhook_url, row.owner, row.id, status)
    increments.save(connection)
    return [row.id for row in rows]


def _store_endings(connection: Connection, outcomes: Sequence[Outcome]) -> None:
    rows, increments = [], Increments()
    for outcome in outcomes:
        job = outcome.job
        status: Status = "succeeded" if outcome.result else "failed"
        values = {name: getattr(outcome, name) for name in ("result", "error", "tokens_per_second", "answer_key")}
        rows.append({"job_id": job.id, "status": status, **values})
        webhooks.enqueue_for_job(connection, job.webhook_url, job.owner, job.id, status, outcome.result)
        increments.add_outcome(outcome)
    connection.execute(_FINISH, rows)
    outputs.save(connection, outcomes)
    # Last, since other workers wait for these rows until the commit.
    increments.save(connection)


def _held(attempts: Collection[tuple[str, int]]) -> ColumnElement[bool]:
    by_id = jobs.c.id.in_([job_id for job_id, _ in attempts])
    return by_id & (jobs.c.status + "" == "running") & tuple_(jobs.c.id, jobs.c.attempts).in_(attempts)


def _lease_expired() -> ColumnElement[bool]:
    return (jobs.c.status == "running") & (jobs.c.lease_expires_at < now())
