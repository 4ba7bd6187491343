"""A clock that stands still while the process is suspended, so that a suspension times no job out."""

import threading
import time

from inferq_shared.process import Loop

_TICK_S = 0.25
_LONGEST_GAP_S = 1


class _AwakeClock:
    def __init__(self) -> None:
        self._elapsed_s = self._read_at = time.monotonic()
        self._lock = threading.Lock()

    def __call__(self) -> float:
        with self._lock:
            now = time.monotonic()
            self._elapsed_s += min(now - self._read_at, _LONGEST_GAP_S)
            self._read_at = now
            return self._elapsed_s


awake_time = _AwakeClock()


def start_clock() -> None:
    """The clock takes a long gap between two readings for a suspension, so something must keep reading it."""
    Loop("clock", awake_time, _TICK_S).start()
