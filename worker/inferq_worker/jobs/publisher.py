"""Publishes events from a thread of its own, so that a slow or absent Redis never holds up the engine."""

import threading
from collections import deque

from redis import Redis

from inferq_shared.process import Loop
from inferq_shared.redis import events
from inferq_shared.redis.events import EventBatch

# Each message wakes Redis, a gateway and a client, often on the model's own cores. So fast tokens travel together.
_PAUSE_S = 0.04


class Publisher:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        self._pending: deque[EventBatch] = deque()
        self._urgent = threading.Event()
        self._loop = Loop("publishing", self._flush, interval_s=60)
        self._loop.start()

    def publish(self, batch: EventBatch) -> None:
        if batch != EventBatch():
            self._pending.append(batch)
            if batch.ended_job_ids or batch.wake_dispatch or any(fragment.number <= 1 for fragment in batch.fragments):
                self._urgent.set()
            self._loop.wake()

    def _flush(self) -> None:
        """What Redis does not take is dropped: subscribers then get the text from the stored result."""
        if self._pending:
            self._urgent.clear()
            merged = EventBatch()
            for _ in range(len(self._pending)):
                merged.extend(self._pending.popleft())
            events.publish(self._redis, merged)
            self._urgent.wait(_PAUSE_S)
