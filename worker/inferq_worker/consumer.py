"""The Celery worker. Each task thread claims its message's jobs, hands them to the engine, and stores the outcomes."""

import logging
import threading
import warnings
from concurrent.futures import FIRST_COMPLETED, wait

from celery import signals
from celery.exceptions import SecurityWarning

from inferq_shared.broker import TASK_NAME, make_celery, model_queue, worker_queue
from inferq_shared.errors import InferqError, describe, wrong_kind
from inferq_shared.events import News
from inferq_shared.store.workers import Worker
from inferq_worker.leases import Leases
from inferq_worker.runner import Runner

log = logging.getLogger(__name__)

# Threads beyond those that batch lines can occupy, so that a single job always finds one.
_SPARE_THREADS = 16


def consume(redis_url: str, worker: Worker, leases: Leases, runner: Runner) -> None:
    """Serve until SIGTERM or SIGINT, then hand unfinished jobs back."""
    app = make_celery(redis_url)

    def run(*job_ids: str) -> None:
        _run(list(job_ids), leases, runner)

    app.task(run, name=TASK_NAME)
    # Celery tells root to pass --uid, an option that inferq does not have.
    warnings.simplefilter("ignore", SecurityWarning)
    # Having a receiver keeps Celery from configuring logging.
    signals.setup_logging.connect(lambda **_: None, weak=False)
    signals.worker_ready.connect(lambda **_: leases.set_state("ready"), weak=False)
    # Sent from a signal handler, which must not take locks.
    signals.worker_shutting_down.connect(lambda **_: threading.Thread(target=leases.hand_back).start(), weak=False)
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


def _run(job_ids: list[str], leases: Leases, runner: Runner) -> None:
    claimed = leases.claim(job_ids)
    prepared = {}
    for attempt, body in claimed.items():
        try:
            if attempt.job.kind not in runner.kinds:
                raise wrong_kind(attempt.job.model, attempt.job.kind)
            prepared[attempt] = runner.prepare(attempt.job, body)
        except InferqError as error:
            attempt.fail(error)
        except Exception as error:
            log.exception("Could not prepare %s", attempt.job.id)
            attempt.fail(InferqError(f"The prompt could not be prepared: {describe(error)}", "engine_error"))
    leases.publish(News([attempt.begin() for attempt in prepared]))
    runner.submit(prepared)
    pending = {attempt.outcome: attempt for attempt in claimed}
    while pending:
        settled, _ = wait(pending, return_when=FIRST_COMPLETED)
        leases.store([pending.pop(outcome) for outcome in settled])
