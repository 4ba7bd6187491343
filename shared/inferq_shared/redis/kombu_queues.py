"""All that inferq assumes of kombu's insides: how it makes connections, and which keys hold a queue."""

import base64
import json
from typing import Any

from kombu.transport import redis as kombu_redis
from redis import ConnectionPool, Redis

from inferq_shared.redis.connection import connection_pool

# With one priority, a queue is one list under its own name.
LAYOUT_OPTIONS = {"priority_steps": [0]}


class _Channel(kombu_redis.Channel):
    def _get_pool(self, asynchronous: bool = False) -> ConnectionPool:
        """kombu reads only some of the URLs and options that redis-py does."""
        pool, channel = connection_pool(self.connection.client.transport_options["url"]), self

        class Polled(pool.connection_class):  # type: ignore[name-defined,misc]
            def disconnect(self, *args: Any, **kwargs: Any) -> None:
                super().disconnect(*args, **kwargs)
                if channel._registered:
                    channel._on_connection_disconnect(self)  # type: ignore[no-untyped-call]

        if asynchronous:
            pool.connection_class = Polled
        return pool


class Transport(kombu_redis.Transport):
    Channel = _Channel


def waiting_job_ids(redis: Redis, queue: str) -> set[str]:
    messages: Any = redis.lrange(queue, 0, -1)
    bodies = (json.loads(message)["body"] for message in messages)
    # Celery's message protocol 2: the body is [args, kwargs, options].
    return {job_id for body in bodies for job_id in json.loads(base64.b64decode(body))[0]}


def discard(redis: Redis, queue: str) -> None:
    redis.delete(queue, f"_kombu.binding.{queue}", f"_kombu.binding_permanent.{queue}")
