"""One try at a job, from its claim until its outcome is stored."""

from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from inferq_shared.errors import InferqError
from inferq_shared.events import Fragment
from inferq_shared.jobs import Job, Json, Outcome


class Attempt:
    """Any thread may settle it, and the first outcome stands. The engine drops a settled attempt at its next step."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.outcome: Future[Outcome] = Future()
        self.answer_key: str | None = None
        self._events: list[Json] = []

    @property
    def key(self) -> tuple[str, int]:
        return self.job.id, self.job.attempts

    def begin(self) -> Fragment:
        """The news that the request has been accepted."""
        return Fragment(*self.key, 0, {})

    def record(self, event: Json) -> Fragment:
        """Number a delta, or an image job's progress, and keep it to be stored with the outcome."""
        self._events.append(event)
        return Fragment(*self.key, len(self._events), event)

    def succeed(self, result: Json, tokens_per_second: float | None = None, images: list[bytes] | None = None) -> None:
        self._settle(Outcome(self.job, result, None, tokens_per_second, self._events, images or [], self.answer_key))

    def fail(self, error: InferqError) -> None:
        self._settle(Outcome(self.job, error=error.to_json(), events=list(self._events)))

    def fail_if_overdue(self, running_s: float) -> None:
        if (timeout_s := self.job.timeout_s) and running_s > timeout_s:
            self.fail(InferqError(f"The job ran for longer than its timeout of {timeout_s:g} s.", "timeout"))

    def give_up(self) -> None:
        """Hand the job back to the queue. For a job that is no longer held, that changes nothing."""
        self._settle(Outcome(self.job))

    def _settle(self, outcome: Outcome) -> None:
        with suppress(InvalidStateError):
            self.outcome.set_result(outcome)
