"""The Celery worker."""

import threading
import warnings
from collections.abc import Callable

from celery import signals
from celery.exceptions import SecurityWarning

from inferq_shared.protocol.queues import model_queue, worker_queue
from inferq_shared.redis.broker import TASK_NAME, make_celery
from inferq_shared.store.workers import Worker
from inferq_worker.jobs.leases import Leases

# Threads beyond those that batch lines can occupy, so that a single job always finds one.
_SPARE_THREADS = 16


def consume(
    redis_url: str, worker: Worker, leases: Leases, run_jobs: Callable[[list[str]], None], drain_s: float
) -> None:
    """Serve until SIGTERM or SIGINT, then drain, and hand unfinished jobs back."""
    app = make_celery(redis_url)

    def run(*job_ids: str) -> None:
        run_jobs(list(job_ids))

    app.task(run, name=TASK_NAME)
    # Celery tells root to pass --uid, an option that inferq does not have.
    warnings.simplefilter("ignore", SecurityWarning)
    # Having a receiver keeps Celery from configuring logging.
    signals.setup_logging.connect(lambda **_: None, weak=False)
    signals.worker_ready.connect(lambda **_: leases.set_state("ready"), weak=False)
    # Sent from a signal handler, which must not take locks.
    signals.worker_shutting_down.connect(
        lambda **_: threading.Thread(target=leases.drain, args=[drain_s], daemon=True).start(), weak=False
    )
    app.Worker(
        hostname=worker.id,
        queues=[model_queue(worker.model), worker_queue(worker.id)],
        pool_cls="threads",
        concurrency=worker.capacity + _SPARE_THREADS,
        without_mingle=True,
        without_gossip=True,
        without_heartbeat=True,
        quiet=True,
    ).start()
