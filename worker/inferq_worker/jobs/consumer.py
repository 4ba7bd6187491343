"""The Celery worker."""

import signal
import threading
import warnings
from collections.abc import Callable

from celery import signals
from celery.exceptions import SecurityWarning

from inferq_shared.redis.broker import TASK_NAME, make_celery, queue_of
from inferq_shared.store.workers import Worker
from inferq_worker.jobs.leases import Leases

# A message takes a thread until its jobs end. Threads start only when needed, and the dispatcher bounds the messages.
# kombu warns of a higher number.
_MAX_THREADS = 65_535


def consume(
    redis_url: str, worker: Worker, leases: Leases, run_jobs: Callable[[list[str]], None], drain_s: float
) -> None:
    """Serve until SIGTERM or SIGINT, then drain, and hand unfinished jobs back."""
    app = make_celery(redis_url)

    def run(*job_ids: str) -> None:
        run_jobs(list(job_ids))

    def on_ready(**_: object) -> None:
        # Celery would restart the process at a hang-up.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        leases.set_state("ready")

    app.task(run, name=TASK_NAME)
    # Celery tells root to pass --uid, an option that inferq does not have.
    warnings.simplefilter("ignore", SecurityWarning)
    # Having a receiver keeps Celery from configuring logging.
    signals.setup_logging.connect(lambda **_: None, weak=False)
    signals.worker_ready.connect(on_ready, weak=False)
    # Sent from a signal handler, which must not take locks.
    signals.worker_shutting_down.connect(
        lambda **_: threading.Thread(target=leases.drain, args=[drain_s], daemon=True).start(), weak=False
    )
    app.Worker(
        hostname=worker.id,
        queues=[queue_of(worker.id)],
        pool_cls="threads",
        concurrency=_MAX_THREADS,
        without_mingle=True,
        without_gossip=True,
        without_heartbeat=True,
        quiet=True,
    ).start()
