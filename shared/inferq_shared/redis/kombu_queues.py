"""Reads and deletes queues in Redis. kombu has no API for this, so only this module knows its private keys."""

import base64
import json
from collections.abc import Iterable

from redis import Redis

from inferq_shared.protocol.jobs import LAST_PRIORITY

_PRIORITIES = range(LAST_PRIORITY + 1)
_SEPARATOR = "|"
# The transport options that give the layout assumed here: a list for each priority of each queue.
LAYOUT_OPTIONS = {"priority_steps": list(_PRIORITIES), "sep": _SEPARATOR}


class KombuQueues:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis

    def count_messages(self, queue: str, priorities: Iterable[int] = _PRIORITIES) -> int:
        pipeline = self._redis.pipeline(transaction=False)
        for key in _list_keys(queue, priorities):
            pipeline.llen(key)
        return sum(pipeline.execute())

    def waiting_job_ids(self, queue: str) -> set[str]:
        pipeline = self._redis.pipeline()
        for key in _list_keys(queue):
            pipeline.lrange(key, 0, -1)
        bodies = (json.loads(message)["body"] for messages in pipeline.execute() for message in messages)
        # Celery's message protocol 2: the body is [args, kwargs, options].
        return {job_id for body in bodies for job_id in json.loads(base64.b64decode(body))[0]}

    def discard(self, queue: str) -> None:
        self._redis.delete(*_list_keys(queue), f"_kombu.binding.{queue}", f"_kombu.binding_permanent.{queue}")


def _list_keys(queue: str, priorities: Iterable[int] = _PRIORITIES) -> list[str]:
    return [f"{queue}{_SEPARATOR}{priority}" if priority else queue for priority in priorities]
