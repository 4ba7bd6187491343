"""One try at a job, from its claim until its outcome is stored."""

from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from inferq_shared.errors import InferqError
from inferq_shared.jobs import Job, Outcome


class Attempt:
    """Any thread may settle it, and the first outcome stands. The engine drops a settled attempt at its next step."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.outcome: Future[Outcome] = Future()

    @property
    def key(self) -> tuple[str, int]:
        return self.job.id, self.job.attempts

    def settle(self, outcome: Outcome) -> None:
        with suppress(InvalidStateError):
            self.outcome.set_result(outcome)

    def fail(self, error: InferqError) -> None:
        self.settle(Outcome(self.job, error=error.to_json()))

    def give_up(self) -> None:
        """Hand the job back to the queue. For a job that is no longer held, that changes nothing."""
        self.settle(Outcome(self.job))
