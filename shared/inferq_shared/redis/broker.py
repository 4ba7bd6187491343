"""Celery on Redis. A message holds job ids and nothing else, so losing one loses nothing."""

import ssl
from urllib.parse import parse_qs, urlsplit
from uuid import uuid4

from celery import Celery

from inferq_shared.protocol.jobs import LAST_PRIORITY
from inferq_shared.redis.connection import REDIS_TIMEOUT_S, connect_redis
from inferq_shared.redis.kombu_queues import LAYOUT_OPTIONS, KombuQueues

TASK_NAME = "inferq.run"


def make_celery(redis_url: str) -> Celery:
    url = urlsplit(redis_url)
    if url.scheme == "unix":
        redis_url = f"redis+socket://{url.netloc}{url.path}?virtual_host={parse_qs(url.query).get('db', ['0'])[0]}"
    app = Celery("inferq", set_as_current=False)
    app.conf.update(
        # These two, unlike broker_url, are not overridden by another program's CELERY_BROKER_URL.
        broker_read_url=redis_url,
        broker_write_url=redis_url,
        # kombu, unlike redis-py, would not check the server's certificate.
        broker_use_ssl={"ssl_cert_reqs": ssl.CERT_REQUIRED} if url.scheme == "rediss" else None,
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        broker_transport_options={
            # Leases redeliver. kombu's own redelivery repeats long jobs, and crashes the worker if Redis dies.
            "ack_emulation": False,
            **LAYOUT_OPTIONS,
            "socket_timeout": REDIS_TIMEOUT_S,
            "socket_connect_timeout": REDIS_TIMEOUT_S,
        },
        accept_content=["json"],
        task_ignore_result=True,
        task_publish_retry=False,
        # With early acks or prefetching, the threads pool leaves messages waiting for seconds.
        task_acks_late=True,
        worker_prefetch_multiplier=1,
        worker_disable_prefetch=True,
        worker_cancel_long_running_tasks_on_connection_loss=False,
        worker_enable_remote_control=False,
        worker_hijack_root_logger=False,
        worker_redirect_stdouts=False,
    )
    return app


class Broker:
    """The sending side."""

    def __init__(self, redis_url: str) -> None:
        self._celery = make_celery(redis_url)
        self.queues = KombuQueues(connect_redis(redis_url))

    def send(self, queue: str, job_ids: list[str], priority: int) -> None:
        # Celery's own message, without the routing, signals and result object that make `send_task` twice as slow.
        message = self._celery.amqp.as_task_v2(
            str(uuid4()), TASK_NAME, job_ids, ignore_result=True, argsrepr="", kwargsrepr=""
        )
        with self._celery.producer_or_acquire() as producer:
            priority = min(priority, LAST_PRIORITY)
            producer.publish(
                message.body, queue, priority=priority, serializer="json", headers=message.headers, exchange=""
            )
