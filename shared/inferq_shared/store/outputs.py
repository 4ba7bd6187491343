"""What a job made besides its result: its events, for late subscribers, and its images."""

from collections.abc import Sequence

from sqlalchemy import Connection, bindparam, insert, select

from inferq_shared.errors import not_found
from inferq_shared.protocol.jobs import Job, Json, Outcome
from inferq_shared.protocol.kinds import KINDS
from inferq_shared.redis.events import public
from inferq_shared.store.schema import event_logs, images

_INSERT_EVENTS = insert(event_logs)
_EVENTS = select(event_logs.c.events).where(event_logs.c.job_id == bindparam("job_id"))


def save(connection: Connection, outcomes: Sequence[Outcome]) -> None:
    if logs := [{"job_id": o.job.id, "events": list(map(public, o.events))} for o in outcomes if len(o.events) > 1]:
        connection.execute(_INSERT_EVENTS, logs)
    if pngs := [{"job_id": o.job.id, "number": n, "png": png} for o in outcomes for n, png in enumerate(o.images)]:
        connection.execute(insert(images), pngs)


def events(connection: Connection, job: Job) -> list[Json]:
    """Those of an ended job's last attempt, from its opening one. If it sent none, they are made from its result."""
    stored: list[Json] | None = connection.scalar(_EVENTS, {"job_id": job.id})
    return stored or ([{}, *KINDS[job.kind].replay(job.result)] if job.result else [])


def image(connection: Connection, job_id: str, number: int) -> bytes:
    png: bytes | None = connection.scalar(
        select(images.c.png).where(images.c.job_id == job_id, images.c.number == number)
    )
    if png is None:
        raise not_found("image", f"{job_id}/{number}")
    return png
