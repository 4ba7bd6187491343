"""When to try a request again, and how long to wait first."""

import time
from collections.abc import Collection

from tenacity import RetryCallState, Retrying, wait_exponential, wait_random

from inferq.connection import Connection
from inferq_shared.retries import retrying

TRANSIENT_CODES = ("unavailable", "rate_limit_exceeded")
# Up to the gateway's Retry-After, with jitter so that a restarted gateway's callers do not all come back at once.
_BACK_OFF = wait_exponential(0.1, max=2) + wait_random(0, 0.2)
# An address that has never answered is more likely wrong than restarting.
_FIRST_CONTACT_S = 0.5


class Patience:
    """A stop condition that counts from the first failure, since a long poll or a stream may run well before it."""

    def __init__(self, connection: Connection, seconds: float) -> None:
        self._connection = connection
        self._seconds = seconds
        self._failed_at: float | None = None

    def reset(self) -> None:
        self._failed_at = None

    def __call__(self, state: RetryCallState) -> bool:
        now = time.monotonic()
        self._failed_at = self._failed_at or now
        never_answered = not self._connection.answered and now - state.start_time > _FIRST_CONTACT_S
        return never_answered or now - self._failed_at >= self._seconds


def with_retries(patience: Patience, codes: Collection[str] = TRANSIENT_CODES, warning: str | None = None) -> Retrying:
    """Only for requests that are safe to repeat."""
    return retrying(codes, stop=patience, wait=_BACK_OFF, warning=warning)
