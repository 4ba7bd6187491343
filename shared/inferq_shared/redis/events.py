"""Live events. No job needs them in order to end: they only save polling."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from redis import Redis

EVENTS_CHANNEL = "inferq:events"
CANCEL_CHANNEL = "inferq:cancel"
# A log is deleted when its job ends. This is for those whose ending was never published.
LOG_TTL_S = 3600
# In a logged delta: the tokens behind it, for an attempt that takes the answer over. Subscribers do not see it.
TOKENS_FIELD = "_tokens"


class Fragment(NamedTuple):
    """One of an attempt's events: a delta, or an image's progress.

    Number 0 says that the attempt has begun. Its `inherits` gives, for earlier attempts, how many of their first
    events this one repeats, so that a subscriber who has seen no more than those can carry on.
    """

    job_id: str
    attempt: int
    number: int
    data: dict[str, Any]


@dataclass
class EventBatch:
    """What one message tells the gateways."""

    fragments: list[Fragment] = field(default_factory=list)
    ended_job_ids: list[str] = field(default_factory=list)
    # A worker has room for more jobs, or a batch may be complete.
    wake_dispatch: bool = False

    def extend(self, other: Self) -> None:
        self.fragments += other.fragments
        self.ended_job_ids += other.ended_job_ids
        self.wake_dispatch |= other.wake_dispatch

    @classmethod
    def decode(cls, data: bytes) -> Self:
        fragments, ended_job_ids, wake_dispatch = json.loads(data)
        return cls([Fragment(*fragment) for fragment in fragments], ended_job_ids, wake_dispatch)


def public(event: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in event.items() if name != TOKENS_FIELD}


def publish(redis: Redis, batch: EventBatch) -> None:
    """Append the fragments to their jobs' replay logs and tell the gateways, in one round trip."""
    # A transaction, so that the log never holds half of a step.
    pipeline = redis.pipeline()
    for job_id, attempt, number, data in batch.fragments:
        pipeline.xadd(_log_key(job_id), {"data": json.dumps(data)}, id=f"{attempt}-{number}")
        pipeline.expire(_log_key(job_id), LOG_TTL_S)
    if batch.ended_job_ids:
        pipeline.unlink(*map(_log_key, batch.ended_job_ids))
    pipeline.publish(EVENTS_CHANNEL, json.dumps([batch.fragments, batch.ended_job_ids, batch.wake_dispatch]))
    # Stream ids only grow, so Redis refuses an attempt's fragments once a later attempt has written.
    pipeline.execute(raise_on_error=False)


def read_log(redis: Redis, job_id: str, attempt: int, number: int) -> list[Fragment]:
    """The logged fragments from this one on."""
    entries: Any = redis.xrange(_log_key(job_id), min=f"{attempt}-{number}")
    places = [(entry_id.split(b"-"), fields[b"data"]) for entry_id, fields in entries]
    return [Fragment(job_id, int(place[0]), int(place[1]), json.loads(data)) for place, data in places]


def _log_key(job_id: str) -> str:
    return f"inferq:log:{job_id}"
