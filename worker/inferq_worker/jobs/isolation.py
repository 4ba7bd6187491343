"""Limits how many suspects of a crash run together. store/suspects.py in the shared package sets the limits."""

import threading
import time
from collections.abc import Iterable
from functools import partial

from inferq_worker.jobs.attempt import Attempt

# How often an attempt that was turned away should ask again.
RETRY_S = 0.05


class Isolation:
    """Other jobs run beside suspects, until a suspect's limit is 1. That one has the worker to itself."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._running: set[Attempt] = set()
        self._limits: dict[Attempt, int] = {}
        # It runs alone, or waits for the others to end so that it can.
        self._solo: Attempt | None = None
        self._next_solo_at = 0.0

    def admit(self, attempts: Iterable[Attempt]) -> list[Attempt]:
        """Those that may start now."""
        with self._lock:
            return [attempt for attempt in attempts if attempt.outcome.done() or self._start(attempt)]

    def _start(self, attempt: Attempt) -> bool:
        if (limit := attempt.suspicion.group_limit) == 1:
            if not self._solo and time.monotonic() >= self._next_solo_at:
                self._solo = attempt
                attempt.outcome.add_done_callback(partial(self._leave, attempt))
            if self._solo is not attempt or self._running:
                return False
        elif self._solo or (limit and len(self._limits) >= min([limit, *self._limits.values()])):
            return False
        self._running.add(attempt)
        if limit:
            self._limits[attempt] = limit
        attempt.outcome.add_done_callback(partial(self._leave, attempt))
        return True

    def _leave(self, attempt: Attempt, _: object) -> None:
        with self._lock:
            self._running.discard(attempt)
            self._limits.pop(attempt, None)
            if self._solo is attempt:
                # Those who waited go first, so that a row of suspects starves nobody.
                self._solo, self._next_solo_at = None, time.monotonic() + 2 * RETRY_S
