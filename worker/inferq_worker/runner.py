"""What the Celery consumer needs of the thread that runs a model."""

from typing import Any, Protocol

from inferq_shared.jobs import Job, Json
from inferq_shared.requests import Kind
from inferq_worker.attempt import Attempt
from inferq_worker.cores import Cores
from inferq_worker.watchdog import Watchdog


class Work(Protocol):
    """A request that is ready for the model."""

    @property
    def key(self) -> str | None:
        """Equal for jobs that may share one answer."""

    @property
    def fingerprint(self) -> str | None:
        """Equal for attempts that can go on from each other's events."""

    def resume(self, deltas: list[Json]) -> None: ...


class Runner(Protocol):
    kinds: list[Kind]

    def prepare(self, job: Job, body: Json) -> Work:
        """Check a request and do the work that needs no model, on the caller's thread. Raises InferqError."""

    def submit(self, prepared: dict[Attempt, Any]) -> None:
        """Queue attempts, each with what `prepare` returned. The runner settles them."""

    def run_forever(self, cores: Cores, watchdog: Watchdog) -> None:
        """An exception from here ends the worker."""
