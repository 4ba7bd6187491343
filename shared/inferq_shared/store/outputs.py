"""What a job made besides its result: its events, for late subscribers, and its images."""

from collections.abc import Sequence

from sqlalchemy import Connection, insert, select

from inferq_shared.errors import not_found
from inferq_shared.protocol.jobs import Json, Outcome
from inferq_shared.redis.events import public
from inferq_shared.store.schema import event_logs, images

_INSERT_EVENTS = insert(event_logs)


def save(connection: Connection, outcomes: Sequence[Outcome]) -> None:
    if logs := [{"job_id": o.job.id, "events": list(map(public, o.events))} for o in outcomes if len(o.events) > 1]:
        connection.execute(_INSERT_EVENTS, logs)
    if pngs := [{"job_id": o.job.id, "number": n, "png": png} for o in outcomes for n, png in enumerate(o.images)]:
        connection.execute(insert(images), pngs)


def events(connection: Connection, job_id: str) -> list[Json]:
    return connection.scalar(select(event_logs.c.events).where(event_logs.c.job_id == job_id)) or []


def image(connection: Connection, job_id: str, number: int) -> bytes:
    png: bytes | None = connection.scalar(
        select(images.c.png).where(images.c.job_id == job_id, images.c.number == number)
    )
    if png is None:
        raise not_found("image", f"{job_id}/{number}")
    return png
