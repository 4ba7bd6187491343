"""When to try a request again, and how long to wait first."""

import random
import time
from collections.abc import Callable, Collection
from typing import TypeVar

from inferq.connection import Connection
from inferq_shared.errors import InferqError

T = TypeVar("T")

PASSING_CODES = ("unavailable", "rate_limit_exceeded")
_FIRST_DELAY_S = 0.1
# The gateway's Retry-After.
_LONGEST_DELAY_S = 2
# An address that has never answered is more likely wrong than restarting.
_FIRST_CONTACT_S = 0.5


class Retries:
    """One run of failures. Make it before the first try."""

    def __init__(
        self,
        connection: Connection,
        patience_s: float,
        codes: Collection[str] = PASSING_CODES,
        announce: Callable[[InferqError], None] | None = None,
    ) -> None:
        self._connection = connection
        self._patience_s = patience_s
        self._codes = codes
        self._announce = announce
        self._began_at = time.monotonic()
        self._failed_at: float | None = None
        self._delay_s = _FIRST_DELAY_S

    def run(self, call: Callable[[], T]) -> T:
        """Only for requests that are safe to repeat."""
        while True:
            try:
                return call()
            except InferqError as error:
                self.pause_or_raise(error)

    def pause_or_raise(self, error: InferqError) -> None:
        now = time.monotonic()
        self._failed_at = self._failed_at or now
        never_there = not self._connection.answered and now - self._began_at > _FIRST_CONTACT_S
        if error.code not in self._codes or never_there or now - self._failed_at >= self._patience_s:
            raise error
        if self._announce and self._failed_at == now:
            self._announce(error)
        # Uneven, so that the callers of a restarted gateway do not all come back at once.
        time.sleep(self._delay_s * random.uniform(1, 1.5))
        self._delay_s = min(2 * self._delay_s, _LONGEST_DELAY_S)
