"""A job's events, each once and in order: live, from Redis's replay log, and at last from the database."""

import asyncio
import re
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple, Self

from inferq_api.streams.hub import Hub
from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Job
from inferq_shared.protocol.kinds import KINDS
from inferq_shared.redis.events import Fragment, public

DONE_ID = "done"
_EVENTS_A_TURN = 64


class Event(NamedTuple):
    # status, delta, progress, restart or done.
    name: str
    id: str
    # JSON, except for `done`, which carries the Job.
    data: Any


@dataclass
class Cursor:
    """How many of an attempt's fragments a subscriber has had. It is also the event id, so any gateway resumes it.

    Attempt 0 is the time in the queue. An attempt's fragment 0 is its `status` event.
    """

    attempt: int = 0
    seen: int = 0
    # The attempt that began the answer which this one continues. It is known once the opening fragment has passed.
    origin: int = 1

    @classmethod
    def parse(cls, event_id: str) -> Self:
        if not (match := re.fullmatch(r"([0-9]{1,9})-([0-9]{1,9})", event_id)):
            raise InferqError("Last-Event-ID is not the id of an event.", param="Last-Event-ID")
        return cls(int(match[1]), int(match[2]))

    def misses_some_before(self, fragment: Fragment) -> bool:
        return fragment.number > 0 and (fragment.attempt, fragment.number) > (self.attempt, self.seen)

    def advance(self, job: Job, fragments: Iterable[Fragment]) -> Iterator[Event]:
        """The events for those fragments that are new and follow on without a gap."""
        for _, attempt, number, data in fragments:
            if number == 0 and (attempt, 0) >= (self.attempt, self.seen):
                inherits = data.get("inherits", {})
                self.origin = min(map(int, inherits), default=max(attempt, 1))
                yield from self._begin(attempt, inherited=inherits.get(str(self.attempt), 0))
            elif (attempt, number) == (self.attempt, self.seen):
                self.seen += 1
                yield self._event(KINDS[job.kind].event, public(data))

    def _begin(self, attempt: int, inherited: int) -> Iterator[Event]:
        self.attempt = attempt
        if self.seen - 1 > inherited:
            self.seen = 0
            yield self._event("restart", {"attempt": attempt})
        self.seen = max(self.seen, 1)
        yield self._event("status", {"status": "running" if attempt else "queued", "attempt": attempt})

    def _event(self, name: str, data: dict[str, Any]) -> Event:
        return Event(name, f"{self.attempt}-{self.seen}", data)


async def follow(hub: Hub, job_id: str, cursor: Cursor) -> AsyncGenerator[Event, None]:
    count = 0
    async with aclosing(_follow(hub, job_id, cursor)) as events:
        async for event in events:
            yield event
            # Replaying a long answer to a fast reader would never wait, and so never let another request run.
            if (count := count + 1) % _EVENTS_A_TURN == 0:
                await asyncio.sleep(0)


async def _follow(hub: Hub, job_id: str, cursor: Cursor) -> AsyncGenerator[Event, None]:
    with hub.watch(job_id) as watch:
        job = await hub.read_job(job_id)
        for event in cursor.advance(job, [Fragment(job_id, 0, 0, {})]):
            yield event
        fragments = []
        if job.attempts and job.status != "succeeded":
            fragments = await hub.read_log(job_id, *max((cursor.attempt, cursor.seen), (job.attempts, 0)))
        # After a gap that the log could not fill, the rest waits for the job's end.
        attempt_with_gap = None
        while not job.ended:
            for fragment in fragments:
                if cursor.misses_some_before(fragment) and fragment.attempt != attempt_with_gap:
                    for event in cursor.advance(job, await hub.read_log(job_id, cursor.attempt, cursor.seen)):
                        yield event
                    attempt_with_gap = fragment.attempt if cursor.misses_some_before(fragment) else None
                for event in cursor.advance(job, [fragment]):
                    yield event
            await watch.changed.wait()
            watch.changed.clear()
            fragments = [watch.fragments.popleft() for _ in range(len(watch.fragments))]
            if watch.ended.is_set():
                job = await hub.read_job(job_id)
        for event in cursor.advance(job, chain(fragments, await hub.read_stored_events(job))):
            yield event
        yield Event("done", DONE_ID, job)
