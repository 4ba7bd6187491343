"""Ends a worker whose engine has hung. Its jobs' leases then lapse, and the supervisor starts another."""

import faulthandler
import time


class Watchdog:
    """faulthandler's timer needs no GIL, which hung native code may hold. It prints where each thread is."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._armed_at: float | None = None

    def note_progress(self) -> None:
        # Arming starts a thread, so it is not done at every step.
        slack_s = self._timeout_s / 10
        if self._armed_at is None or time.monotonic() - self._armed_at > slack_s:
            self._armed_at = time.monotonic()
            faulthandler.dump_traceback_later(self._timeout_s + slack_s, exit=True)

    def rest(self) -> None:
        self._armed_at = None
        faulthandler.cancel_dump_traceback_later()
