"""One try at a job, from its claim until its outcome is stored."""

import time
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from inferq_shared.errors import InferqError
from inferq_shared.protocol.fair_share import Flow
from inferq_shared.protocol.jobs import Job, Json, Outcome
from inferq_shared.redis.events import Fragment
from inferq_shared.store.suspects import Suspicion


class Attempt:
    """Any thread may settle it, and the first outcome stands. The engine drops a settled attempt at its next step."""

    def __init__(self, job: Job, suspicion: Suspicion) -> None:
        self.job = job
        self.suspicion = suspicion
        self.outcome: Future[Outcome] = Future()
        self.answer_key: str | None = None
        self._events: list[Json] = []
        self._claimed_at = time.monotonic()
        self._first_token_s: float | None = None

    @property
    def key(self) -> tuple[str, int]:
        return self.job.id, self.job.attempts

    @property
    def flow(self) -> Flow:
        return Flow(self.job.priority, self.job.owner)

    @property
    def has_output(self) -> bool:
        return len(self._events) > 1

    def begin(self, fingerprint: str | None, logged: list[Fragment]) -> list[Fragment]:
        """The attempt's opening event, then the events taken over from the latest earlier attempt.

        They are taken only if the log has them from the start, and `fingerprint` says that they came of the same
        prompt and weights.
        """
        latest = [fragment for fragment in logged if fragment.attempt == logged[-1].attempt]
        events = [fragment.data for place, fragment in enumerate(latest) if fragment.number == place]
        inherits = {}
        if events and events[0]["fingerprint"] == fingerprint:
            counts = {**events[0]["inherits"], str(latest[0].attempt): len(events) - 1}
            inherits = {attempt: min(count, len(events) - 1) for attempt, count in counts.items()}
        opening = {"fingerprint": fingerprint, "inherits": inherits}
        return [self.record(event) for event in [opening, *(events[1:] if inherits else [])]]

    def record(self, event: Json) -> Fragment:
        """Number a delta, or an image job's progress, and keep it to be stored with the outcome."""
        if len(self._events) == 1 and self.job.attempts == 1:
            waited_s = (self.job.started_at or 0) - self.job.created_at
            self._first_token_s = waited_s + time.monotonic() - self._claimed_at
        self._events.append(event)
        return Fragment(*self.key, len(self._events) - 1, event)

    def succeed(self, result: Json, tokens_per_second: float | None = None, images: list[bytes] | None = None) -> None:
        details = self._events, images or [], self.answer_key, self._first_token_s
        self._settle(Outcome(self.job, result, None, tokens_per_second, *details))

    def fail(self, error: InferqError) -> None:
        self._settle(Outcome(self.job, error=error.to_json(), events=list(self._events)))

    def fail_if_overdue(self, running_s: float) -> None:
        if (timeout_s := self.job.timeout_s) and running_s > timeout_s:
            self.fail(InferqError(f"The job ran for longer than its timeout of {timeout_s:g} s.", "timeout"))

    def hand_back(self) -> None:
        """Hand the job back to the queue. For a job that is no longer held, that changes nothing."""
        self._settle(Outcome(self.job))

    def _settle(self, outcome: Outcome) -> None:
        with suppress(InvalidStateError):
            self.outcome.set_result(outcome)
