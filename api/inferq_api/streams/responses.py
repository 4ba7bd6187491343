"""A job's events as a response's numbered events, the same at every gateway and at every reading."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from starlette.concurrency import run_in_threadpool

from inferq_api.streams.hub import Hub
from inferq_api.streams.relay import Cursor, follow
from inferq_api.views.responses import read_response
from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Job, Json
from inferq_shared.protocol.responses.chat import in_own_terms
from inferq_shared.protocol.responses.output import Output
from inferq_shared.protocol.responses.response import opening_json
from inferq_shared.store import responses
from inferq_shared.store.database import Database

# An answer that had to begin again is numbered from the next multiple of this, which no answer's events can reach.
# So a number alone says whether its reader has a part of the answer that stands.
_NUMBERS_AN_ANSWER = 10_000_000
_RESTARTED = InferqError(
    "The worker stopped in the middle of this answer, which has begun again. "
    "Discard what you have, and stream the response from its start.",
    "worker_lost",
)
# The protocol has no event for a cancellation. The response in the event has that status.
_LAST_EVENTS = {"completed": "response.completed", "failed": "response.failed"}


class ResponseStream:
    """It reads the request's options whenever it needs them, since they may be megabytes and streams are many."""

    def __init__(self, hub: Hub, database: Database, job: Job, starting_after: int | None = None) -> None:
        self._hub = hub
        self._database = database
        self._job = job
        self._cursor = Cursor()
        # The number of the last event that the reader has, and the place in the answer of the next.
        self._last = -1 if starting_after is None else starting_after
        self._place = 0
        self._caught_up = self._last < 0
        # Once the reader holds a part of a discarded answer, it gets no more deltas.
        self._stale = False
        self._started = False

    async def groups(self) -> AsyncGenerator[list[Json], None]:
        """The events, in lists that are never empty.

        Unless the response is in the background, the first list comes when a worker has accepted or refused it.
        """
        try:
            async with aclosing(self._groups()) as groups:
                async for group in groups:
                    if group:
                        yield group
        except InferqError as error:
            # It takes no number of its own, so that a reader who resumes after it misses nothing.
            yield [_error_event(error) | {"sequence_number": max(self._last, 0)}]

    async def _groups(self) -> AsyncGenerator[list[Json], None]:
        output, background = Output(self._job.id), (await self._options())["background"]
        if background:
            yield await self._opening(("created", "queued"), "queued")
        async with aclosing(follow(self._hub, self._job.id, self._cursor)) as events:
            async for name, _, data in events:
                if name == "delta":
                    yield self._numbered(output.add(data), self._cursor.origin)
                elif name == "restart":
                    output = Output(self._job.id)
                    yield self._restart(background)
                elif name == "done":
                    opening = [] if background or self._started else await self._opening(("created",), "in_progress")
                    yield opening + await self._ending(data, output)
                elif data["status"] == "running" and not self._started:
                    self._started = True
                    names = ("in_progress",) if background else ("created", "in_progress")
                    yield await self._opening(names, "in_progress")

    async def _options(self) -> Json:
        return await run_in_threadpool(self._database.read, responses.options, self._job.id)

    async def _opening(self, names: tuple[str, ...], status: str) -> list[Json]:
        """These events are the same whichever attempt's answer follows."""
        response = opening_json(self._job, await self._options(), status)
        return self._numbered([{"type": f"response.{name}", "response": response} for name in names], origin=1)

    def _restart(self, background: bool) -> list[Json]:
        """The new answer follows the opening events: created, perhaps queued, and in_progress."""
        self._place = 3 if background else 2
        return self._go_stale() if self._last >= self._place else []

    async def _ending(self, job: Job, output: Output) -> list[Json]:
        response = await run_in_threadpool(self._database.read, read_response, job)
        closing = output.finish(complete=response["status"] == "completed")
        last = [{"type": _LAST_EVENTS.get(response["status"], "response.incomplete"), "response": response}]
        if job.result:
            events = self._numbered(closing + last, self._cursor.origin)
            return events + self._next_numbers(last) if self._stale else events
        errors = [_error_event(in_own_terms(job.failure()))] if job.error else []
        return self._numbered(closing, self._cursor.origin) + self._next_numbers(errors + last)

    def _numbered(self, events: list[Json], origin: int) -> list[Json]:
        """Those that the reader lacks. `origin` is the attempt that began the answer."""
        new: list[Json] = []
        for event in events:
            number, self._place = (origin - 1) * _NUMBERS_AN_ANSWER + self._place, self._place + 1
            if self._stale:
                break
            if self._caught_up:
                new.append(event | {"sequence_number": number})
                self._last = number
            elif number > self._last:
                new += self._go_stale()
            else:
                self._caught_up = number == self._last
        return new

    def _go_stale(self) -> list[Json]:
        if self._stale:
            return []
        # No event of any answer has this number, so resuming after it cannot splice two answers either.
        self._stale, self._last = True, (self._last // _NUMBERS_AN_ANSWER + 1) * _NUMBERS_AN_ANSWER - 1
        return [_error_event(_RESTARTED) | {"sequence_number": self._last}]

    def _next_numbers(self, events: list[Json]) -> list[Json]:
        """For an ending that every reader must get, whatever it has had."""
        return [event | {"sequence_number": number} for number, event in enumerate(events, self._last + 1)]


def _error_event(error: InferqError) -> Json:
    """Open Responses has the error in a field of its own, and the openai package's type has it spread out."""
    return {**error.to_json(), "type": "error", "error": error.to_json()}
