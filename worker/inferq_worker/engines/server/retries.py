"""Tries a call again after a fault of the server's."""

import asyncio
from contextlib import AbstractAsyncContextManager, nullcontext

from cachetools import LRUCache

from inferq_shared.errors import InferqError
from inferq_worker.engines.server.call import Call
from inferq_worker.engines.server.health import Health
from inferq_worker.engines.server.upstream import ServerFault

_FIRST_DELAY_S, _LONGEST_DELAY_S = 0.1, 4
_LONGEST_RETRY_AFTER_S = 60
# A request fails after this many faults, each at a time when the server was answering others. Some servers say 500
# to a request that they cannot take, and it would otherwise keep its batch from ever ending.
MAX_OWN_FAULTS = 10
# After this many, calls take turns. llama-server fails all of its requests when together they overflow its cache.
_FAULTS_TOGETHER = 2
_OVERLOADED = (429, 503)


class Retries:
    """Counts are kept by job, since a broken stream goes back through the queue and returns as a new attempt."""

    def __init__(self, health: Health) -> None:
        self._health = health
        self._tries: LRUCache[tuple[str, int], tuple[int, int]] = LRUCache(10_000)
        self._turn = asyncio.Lock()

    def turn(self, call: Call) -> AbstractAsyncContextManager[None]:
        """To hold during a try."""
        _, own = self._tries.get(_key(call), (0, 0))
        return self._turn if own >= _FAULTS_TOGETHER else nullcontext()

    async def back_off(self, call: Call, fault: ServerFault) -> None:
        """Returns when the call may be tried again. It keeps its slot, so a full server gets fewer requests."""
        key = _key(call)
        faults, own = self._tries.get(key, (0, 0))
        was_up = fault.status == 429 or await self._health.wait_until_up()
        own += was_up and fault.status not in _OVERLOADED
        self._tries[key] = faults + 1, own
        if own >= MAX_OWN_FAULTS:
            raise InferqError(
                f"The request failed {own} times on a server that answers others. {fault}", "engine_error"
            )
        delay_s = min(_FIRST_DELAY_S * 2 ** min(faults, 10), _LONGEST_DELAY_S)
        await asyncio.sleep(max(delay_s, min(fault.retry_after_s, _LONGEST_RETRY_AFTER_S)))


def _key(call: Call) -> tuple[str, int]:
    return call.attempt.job.id, call.index
