"""Decides which calls are in flight: enough to fill the server, and no more, so that the order stays inferq's."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine
from operator import attrgetter

from inferq_shared.protocol.fair_share import Flow
from inferq_worker.engines.server.call import Call
from inferq_worker.engines.server.prefixes import PrefixCache
from inferq_worker.jobs.fair_queue import FairQueue

_age = attrgetter("arrival")


class Scheduler:
    def __init__(
        self, slots: int, most: int, cache: PrefixCache, run: Callable[[Call], Coroutine[None, None, None]]
    ) -> None:
        """Urgent calls may take the number in flight past `slots`, up to `most`."""
        self._slots = slots
        self._most = most
        self._cache = cache
        self._run = run
        self._waiting: FairQueue[Call] = FairQueue(slots, _age)
        self._flows: Counter[Flow] = Counter()
        self.running: dict[Call, asyncio.Task[None]] = {}

    def add(self, call: Call) -> None:
        self._waiting.add(call.flow, call)

    def remove(self, call: Call, answer_tokens: int | None = None) -> None:
        """Without `answer_tokens`, a running call is broken off. A server stops when its connection closes."""
        if not (task := self.running.pop(call, None)):
            self._waiting.remove(call.flow, call)
            return
        if answer_tokens is None:
            task.cancel()
        self._flows -= Counter([call.flow])
        self._cache.end(call, answer_tokens)

    def require_running(self, call: Call) -> None:
        """For the call's own task. A cancellation that meets one of anyio's, as it connects, can be lost."""
        if self.running.get(call) is not asyncio.current_task():
            raise asyncio.CancelledError

    def prompt_was_read(self, call: Call) -> None:
        self._cache.prompt_was_read(call)
        self.fill()

    def fill(self) -> None:
        while call := self._next():
            queue = self._waiting.items_of(call.flow)
            successor = next(iter(queue[queue.index(call) + 1 :]), None)
            self._waiting.remove(call.flow, call, served=True)
            self._cache.start(call, successor)
            self._flows[call.flow] += 1
            self.running[call] = asyncio.create_task(self._run(call))

    def _next(self) -> Call | None:
        for head in self._waiting.heads(self._flows):
            full = len(self.running) >= self._slots
            if full and not (displaced := self._waiting.displaced_by(head.flow, self._flows)):
                return None
            if call := self._cache.next_of(self._waiting.items_of(head.flow), len(self.running)):
                return call if not full or (displaced and self._make_room(displaced)) else None
        return None

    def _make_room(self, flow: Flow) -> bool:
        """The flow's newest call starts again later. One that has been heard cannot, so the server gets one more."""
        if unheard := [call for call in self.running if call.flow == flow and not call.has_output]:
            self.remove(newest := max(unheard, key=_age))
            newest.started_at = None
            self.add(newest)
        return bool(unheard) or len(self.running) < self._most
