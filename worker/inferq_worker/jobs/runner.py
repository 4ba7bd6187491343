"""The seam between the queue and whatever computes one model's jobs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar, runtime_checkable

from inferq_shared.protocol.jobs import Job, Json, Kind
from inferq_shared.redis.events import EventBatch
from inferq_worker.jobs.attempt import Attempt
from inferq_worker.machine.cores import Cores
from inferq_worker.machine.watchdog import Watchdog


class PreparedJob(Protocol):
    """A request that is ready for the model."""

    @property
    def answer_key(self) -> str | None:
        """Equal for jobs that may share one answer."""


@runtime_checkable
class Resumable(Protocol):
    """A prepared job that can continue from the events that an earlier attempt sent."""

    # Equal for attempts that can continue each other.
    fingerprint: str

    def resume(self, events: list[Json]) -> None: ...


@dataclass(frozen=True)
class RunContext:
    """What the worker gives the runner's thread."""

    publish: Callable[[EventBatch], None]
    cores: Cores
    watchdog: Watchdog

    def run_steps(self, step: Callable[[], None], is_idle: Callable[[], bool], wait: Callable[[], None]) -> None:
        """For ever. While it waits for work, its cores are free for others and the watchdog is off."""
        while True:
            if is_idle():
                self.cores.mark_idle()
                self.watchdog.disarm()
                wait()
            self.watchdog.note_progress()
            self.cores.mark_busy()
            step()


Prepared = TypeVar("Prepared", bound=PreparedJob)


class Runner(ABC, Generic[Prepared]):
    kinds: Sequence[Kind]
    device: str
    # A few words for users on how jobs run, and why.
    path: str | None = None
    # It may refuse a request after `prepare`. It then calls `Attempt.begin` itself, once the request has been accepted,
    # since a stream's status line goes out with that event.
    accepts_late = False
    # Called between steps, on the runner's thread.
    set_threads: Callable[[int], None] | None = None
    # Any thread may call it.
    vram_bytes: Callable[[], int] | None = None

    @abstractmethod
    def prepare(self, job: Job, body: Json) -> Prepared:
        """Check a request and do the work that needs no model, on the caller's thread. Raises InferqError."""

    @abstractmethod
    def submit(self, prepared: dict[Attempt, Prepared]) -> None:
        """Queue attempts, each with what `prepare` returned. The runner settles them."""

    @abstractmethod
    def run_forever(self, context: RunContext) -> None:
        """Runs on the thread that loaded the model. An exception from here ends the worker."""
