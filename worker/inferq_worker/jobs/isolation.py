"""Runs a job alone when workers keep dying under it, so that a crash can be attributed to one job."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from inferq_worker.jobs.attempt import Attempt


class Isolation:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._together: set[Attempt] = set()
        self._one_at_a_time = threading.Lock()
        self._clearing = False
        self._joining = 0

    def join(self, attempts: Iterable[Attempt]) -> None:
        """Wait until these may run beside others."""
        with self._changed:
            self._joining += 1
            self._changed.wait_for(lambda: not self._clearing)
            self._joining -= 1
            self._changed.notify_all()
            for attempt in attempts:
                self._together.add(attempt)
                attempt.outcome.add_done_callback(partial(self._leave, attempt))

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._one_at_a_time:
            with self._changed:
                # Those who waited for the last one go first, so that a row of suspects starves nobody.
                self._changed.wait_for(lambda: not self._joining)
                self._clearing = True
                self._changed.wait_for(lambda: not self._together)
            try:
                yield
            finally:
                with self._changed:
                    self._clearing = False
                    self._changed.notify_all()

    def _leave(self, attempt: Attempt, _: object) -> None:
        with self._changed:
            self._together.discard(attempt)
            if self._clearing:
                self._changed.notify_all()
