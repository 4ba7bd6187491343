"""Ends a worker that has hung. Its jobs' leases then lapse, and the supervisor starts another."""

import faulthandler
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from inferq_shared.process import Loop
from inferq_worker.machine.clock import awake_time

log = logging.getLogger(__name__)


class Watchdog:
    """faulthandler's timer needs no GIL, which hung native code may hold. It prints where each thread is."""

    def __init__(self, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self._armed_at: float | None = None

    def note_progress(self) -> None:
        # Arming starts a thread, so it is not done at every step.
        slack_s = self.timeout_s / 10
        if self._armed_at is None or time.monotonic() - self._armed_at > slack_s:
            self._armed_at = time.monotonic()
            faulthandler.dump_traceback_later(self.timeout_s + slack_s, exit=True)

    def disarm(self) -> None:
        self._armed_at = None
        faulthandler.cancel_dump_traceback_later()


class Deadlines:
    """The same for the many threads that prepare jobs. faulthandler has only one timer."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._started_at: dict[str, float] = {}
        Loop("deadlines", self._check, interval_s=timeout_s / 10).start()

    @contextmanager
    def watching(self, job_id: str) -> Iterator[None]:
        self._started_at[job_id] = awake_time()
        try:
            yield
        finally:
            self._started_at.pop(job_id, None)

    def _check(self) -> None:
        for job_id, started_at in list(self._started_at.items()):
            if awake_time() - started_at > self._timeout_s:
                log.error("Preparing %s has hung. This worker exits, and its jobs will run again.", job_id)
                os._exit(1)
