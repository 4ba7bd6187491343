"""The Celery worker. Each task thread claims its message's jobs, hands them to the engine, and stores the outcomes."""

import logging
import threading
import time
import warnings
from concurrent.futures import FIRST_COMPLETED, wait
from typing import Any

from celery import signals
from celery.exceptions import SecurityWarning

from inferq_shared.broker import TASK_NAME, make_celery, model_queue, worker_queue
from inferq_shared.errors import InferqError, describe, wrong_kind
from inferq_shared.events import News
from inferq_shared.jobs import Json
from inferq_shared.store.workers import Worker
from inferq_worker.attempt import Attempt
from inferq_worker.leases import Leases
from inferq_worker.reuse import Reuse
from inferq_worker.runner import Runner

log = logging.getLogger(__name__)

# Threads beyond those that batch lines can occupy, so that a single job always finds one.
_SPARE_THREADS = 16
_PREPARE_SLICE_S = 0.1


def consume(redis_url: str, worker: Worker, leases: Leases, runner: Runner, reuse: Reuse) -> None:
    """Serve until SIGTERM or SIGINT, then hand unfinished jobs back."""
    app = make_celery(redis_url)

    def run(*job_ids: str) -> None:
        _run(list(job_ids), leases, runner, reuse)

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


def _run(job_ids: list[str], leases: Leases, runner: Runner, reuse: Reuse) -> None:
    claimed = leases.claim(job_ids)
    pending = {attempt.outcome: attempt for attempt in claimed}
    while pending:
        if claimed:
            prepared = _prepare_some(claimed, runner)
            leases.publish(News([attempt.begin() for attempt in prepared if not attempt.job.batch_id]))
            reuse.submit(prepared)
            del prepared
        settled, _ = wait(pending, timeout=0 if claimed else None, return_when=FIRST_COMPLETED)
        if attempts := [pending.pop(outcome) for outcome in settled]:
            leases.store(attempts)
            reuse.forget(attempts)


def _prepare_some(claimed: dict[Attempt, Json], runner: Runner) -> dict[Attempt, Any]:
    """Take attempts from `claimed` for a moment, so that the engine need not wait for a whole run's images."""
    prepared = {}
    deadline = time.monotonic() + _PREPARE_SLICE_S
    while claimed and time.monotonic() < deadline:
        attempt = next(iter(claimed))
        body = claimed.pop(attempt)
        try:
            if attempt.job.kind not in runner.kinds:
                raise wrong_kind(attempt.job.model, attempt.job.kind)
            if not attempt.outcome.done():
                prepared[attempt] = runner.prepare(attempt.job, body)
        except InferqError as error:
            attempt.fail(error)
        except Exception as error:
            log.exception("Could not prepare %s", attempt.job.id)
            attempt.fail(InferqError(f"The request could not be prepared: {describe(error)}", "engine_error"))
    return prepared
