"""What a job made besides its result: its events, for late subscribers, and its images."""

from sqlalchemy import Connection, insert, select

from inferq_shared.errors import not_found
from inferq_shared.protocol.jobs import Json, Outcome
from inferq_shared.redis.events import public
from inferq_shared.store.schema import event_logs, images

_INSERT_EVENTS = insert(event_logs)


def save(connection: Connection, outcome: Outcome) -> None:
    if len(outcome.events) > 1:
        connection.execute(_INSERT_EVENTS, {"job_id": outcome.job.id, "events": list(map(public, outcome.events))})
    for number, png in enumerate(outcome.images):
        connection.execute(insert(images), {"job_id": outcome.job.id, "number": number, "png": png})


def events(connection: Connection, job_id: str) -> list[Json]:
    return connection.scalar(select(event_logs.c.events).where(event_logs.c.job_id == job_id)) or []


def image(connection: Connection, job_id: str, number: int) -> bytes:
    png: bytes | None = connection.scalar(
        select(images.c.png).where(images.c.job_id == job_id, images.c.number == number)
    )
    if png is None:
        raise not_found("image", f"{job_id}/{number}")
    return png
