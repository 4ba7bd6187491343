"""Connections to Redis, for inferq's own use and for Celery's. redis-py reads every URL."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from redis import ConnectionPool, Redis, RedisError, ResponseError, TimeoutError
from redis.connection import parse_url
from redis.sentinel import Sentinel, SentinelConnectionPool

from inferq_shared.errors import InferqError

_TIMEOUTS = {"socket_timeout": 3, "socket_connect_timeout": 3}
_SENTINEL_PORT = 26379
_SENTINEL_FORM = "sentinel://[USER:PASSWORD@]HOST:PORT[,HOST:PORT…]/SERVICE[/DB]"
_SILENCE_S = 5


def connection_pool(url: str) -> ConnectionPool:
    if url.startswith("sentinel"):
        return _sentinel_pool(url)
    return ConnectionPool(**_options(url))


def connect_redis(url: str) -> Redis:
    return Redis(connection_pool=connection_pool(url))


def require_usable(url: str) -> None:
    """Refuse at start what could never work. A Redis that is merely away passes."""
    cluster = InferqError("redis_url names a Redis cluster, which Celery cannot use. Use one Redis, or Sentinel.")
    try:
        with suppress(RedisError), connect_redis(url) as redis:
            try:
                info: Any = redis.info("cluster")
            except ResponseError as error:
                info = {"cluster_enabled": "cluster" in str(error).lower() and "select" in str(error).lower()}
            if info.get("cluster_enabled"):
                raise cluster
    except (TypeError, ValueError) as error:
        raise InferqError(f"Bad setting redis_url: {error}") from None


def messages(redis: Redis, channel: str) -> Iterator[bytes]:
    """Raises RedisError once the server stops answering, as a master does that has been replaced."""
    with redis.pubsub() as subscription:
        subscription.subscribe(channel)
        while True:
            if not (message := subscription.get_message(timeout=_SILENCE_S)):
                subscription.ping()
                if not (message := subscription.get_message(timeout=_SILENCE_S)):
                    raise TimeoutError("Redis does not answer a ping.")
            if message["type"] == "message":
                yield message["data"]


def _options(url: str) -> dict[str, Any]:
    return {**_TIMEOUTS, **parse_url(url), "decode_responses": False}


def _sentinel_pool(url: str) -> ConnectionPool:
    parts = urlsplit(url)
    credentials, at, hosts = parts.netloc.rpartition("@")
    service, _, db = parts.path.strip("/").partition("/")
    if not hosts or not service:
        raise ValueError(f"expected {_SENTINEL_FORM}")
    options = _options(f"redis://{credentials}{at}/{db}?{parts.query}")
    tls = {name: value for name, value in options.items() if name.startswith("ssl_")}
    tls |= {"ssl": True} if parts.scheme == "sentinels" else {}
    own = {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    addresses = [(a.hostname or "", a.port or _SENTINEL_PORT) for a in (urlsplit(f"//{h}") for h in hosts.split(","))]
    sentinel = Sentinel(addresses, sentinel_kwargs=_TIMEOUTS | tls | own)
    return SentinelConnectionPool(service, sentinel, **options | tls)
