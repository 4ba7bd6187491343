"""Publishes news from a thread of its own, so that a slow or absent Redis never holds up the engine."""

from collections import deque

from redis import Redis

from inferq_shared import events
from inferq_shared.events import News
from inferq_shared.process import Loop


class Publisher:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        self._pending: deque[News] = deque()
        self._loop = Loop("publishing", self._flush, interval_s=60)
        self._loop.start()

    def publish(self, news: News) -> None:
        if news != News():
            self._pending.append(news)
            self._loop.wake()

    def _flush(self) -> None:
        """News that Redis does not take is dropped: subscribers then get the text from the stored result."""
        if self._pending:
            merged = News()
            for _ in range(len(self._pending)):
                merged.extend(self._pending.popleft())
            events.publish(self._redis, merged)
