"""A job's events, each once and in order, drawn from live fragments, the replay log and the stored result."""

import re
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from inferq_api.hub import Hub
from inferq_shared.errors import InferqError
from inferq_shared.events import Fragment
from inferq_shared.results import text_of

DONE_ID = "done"


class Event(NamedTuple):
    name: Literal["status", "delta", "restart", "done"]
    id: str
    # JSON, except for `done`, which carries the Job.
    data: Any


@dataclass
class Cursor:
    """How far a subscriber has got. It is also the event id, so any gateway can resume it from any source.

    Attempt 0 is the time in the queue. Within an attempt, step 0 is before its `status` event, step 1 is
    after it, and each character of text is one step more.
    """

    attempt: int = 0
    step: int = 0

    @classmethod
    def parse(cls, event_id: str) -> Self:
        if not (match := re.fullmatch(r"([0-9]{1,9})-([0-9]{1,9})", event_id)):
            raise InferqError("Last-Event-ID is not the id of an event.", param="Last-Event-ID")
        return cls(int(match[1]), int(match[2]))

    @property
    def offset(self) -> int:
        return max(self.step - 1, 0)

    def misses_text_before(self, fragment: Fragment) -> bool:
        return (fragment.attempt, fragment.offset) > (self.attempt, self.offset) and fragment.offset > 0

    def advance(self, fragment: Fragment) -> Iterator[Event]:
        """The events for whatever in the fragment is new and follows on without a gap."""
        if fragment.attempt < self.attempt:
            return
        if fragment.attempt > self.attempt:
            had_text = self.offset > 0
            self.attempt, self.step = fragment.attempt, 0
            if had_text:
                yield self._event("restart", {"attempt": self.attempt})
        if self.step == 0:
            self.step = 1
            yield self._event("status", {"status": "running" if self.attempt else "queued", "attempt": self.attempt})
        if fragment.offset <= self.offset and (text := fragment.text[self.offset - fragment.offset :]):
            self.step += len(text)
            yield self._event("delta", {"content": text})

    def _event(self, name: Literal["status", "delta", "restart"], data: dict[str, Any]) -> Event:
        return Event(name, f"{self.attempt}-{self.step}", data)


async def follow(hub: Hub, job_id: str, cursor: Cursor) -> AsyncGenerator[Event, None]:
    with hub.watch(job_id) as watch:
        job = await hub.read_job(job_id)
        fragments = [Fragment(job_id, 0, 0, "")]
        if job.attempts:
            fragments += await hub.read_log(job_id, *max((cursor.attempt, cursor.offset), (job.attempts, 0)))
        # After a gap that the log could not fill, the rest comes from the stored result.
        attempt_with_gap = None
        while not job.ended:
            for fragment in fragments:
                if cursor.misses_text_before(fragment) and fragment.attempt != attempt_with_gap:
                    for logged in await hub.read_log(job_id, cursor.attempt, cursor.offset):
                        for event in cursor.advance(logged):
                            yield event
                    attempt_with_gap = fragment.attempt if cursor.misses_text_before(fragment) else None
                for event in cursor.advance(fragment):
                    yield event
            await watch.changed.wait()
            watch.changed.clear()
            fragments = [watch.fragments.popleft() for _ in range(len(watch.fragments))]
            if watch.ended.is_set():
                job = await hub.read_job(job_id)
        if job.result:
            fragments.append(Fragment(job_id, job.attempts, 0, text_of(job.result)))
        for fragment in fragments:
            for event in cursor.advance(fragment):
                yield event
        yield Event("done", DONE_ID, job)
