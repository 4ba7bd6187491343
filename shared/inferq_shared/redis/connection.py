"""Connections to Redis."""

from redis import Redis

REDIS_TIMEOUT_S = 3


def connect_redis(url: str) -> Redis:
    return Redis.from_url(url, socket_timeout=REDIS_TIMEOUT_S, socket_connect_timeout=REDIS_TIMEOUT_S)
