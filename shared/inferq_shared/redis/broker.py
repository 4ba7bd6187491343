"""Celery on Redis. A message holds job ids and nothing else, so losing one loses nothing."""

from uuid import uuid4

from celery import Celery

from inferq_shared.redis import kombu_queues
from inferq_shared.redis.connection import connect_redis
from inferq_shared.redis.kombu_queues import LAYOUT_OPTIONS

TASK_NAME = "inferq.run"


def queue_of(worker_id: str) -> str:
    """Each worker has its own, since the dispatcher chooses which worker gets a job."""
    return f"inferq.{worker_id}"


def make_celery(redis_url: str) -> Celery:
    app = Celery("inferq", set_as_current=False)
    app.conf.update(
        # These two, unlike broker_url, are not overridden by another program's CELERY_BROKER_URL.
        # They are placeholders: the transport connects by its own option.
        broker_read_url="redis://unused",
        broker_write_url="redis://unused",
        broker_transport="inferq_shared.redis.kombu_queues:Transport",
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        broker_transport_options={
            # Leases redeliver. kombu's own redelivery repeats long jobs, and crashes the worker if Redis dies.
            "ack_emulation": False,
            **LAYOUT_OPTIONS,
            "url": redis_url,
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
        self._redis = connect_redis(redis_url)

    def send(self, worker_id: str, job_ids: list[str]) -> None:
        # Celery's own message, without the routing, signals and result object that make `send_task` twice as slow.
        message = self._celery.amqp.as_task_v2(
            str(uuid4()), TASK_NAME, job_ids, ignore_result=True, argsrepr="", kwargsrepr=""
        )
        with self._celery.producer_or_acquire() as producer:
            producer.publish(message.body, queue_of(worker_id), serializer="json", headers=message.headers, exchange="")

    def waiting_job_ids(self, worker_id: str) -> set[str]:
        return kombu_queues.waiting_job_ids(self._redis, queue_of(worker_id))

    def discard(self, worker_id: str) -> None:
        kombu_queues.discard(self._redis, queue_of(worker_id))
