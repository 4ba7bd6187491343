"""The body of the Celery task: claim a message's jobs, hand them to the engine, and store their outcomes."""

import logging
import time
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import suppress
from typing import Generic

from redis import Redis, RedisError

from inferq_shared.errors import InferqError, wrong_kind
from inferq_shared.limits import MAX_FETCH_S
from inferq_shared.process import log_failure
from inferq_shared.protocol.jobs import Json
from inferq_shared.redis import events
from inferq_shared.redis.events import EventBatch
from inferq_worker.jobs.attempt import Attempt
from inferq_worker.jobs.isolation import RETRY_S, Isolation
from inferq_worker.jobs.leases import Leases
from inferq_worker.jobs.reuse import Reuse
from inferq_worker.jobs.runner import Prepared, Resumable, Runner
from inferq_worker.machine.watchdog import Deadlines

log = logging.getLogger(__name__)

# A run's jobs reach the engine in slices, so that it need not wait for all of their images to be read.
_PREPARE_SLICE_S = 0.1


class Task(Generic[Prepared]):
    def __init__(
        self, leases: Leases, runner: Runner[Prepared], reuse: Reuse[Prepared], redis: Redis, hang_timeout_s: float
    ) -> None:
        self._leases = leases
        self._runner = runner
        self._reuse = reuse
        self._redis = redis
        self._isolation = Isolation()
        self._deadlines = Deadlines(hang_timeout_s + MAX_FETCH_S)

    def run(self, job_ids: list[str]) -> None:
        try:
            claimed = self._leases.claim(job_ids)
        except InferqError as error:
            log.warning("Could not claim %s. It will be sent again. %s", job_ids[0], error)
            return
        attempts = list(claimed)
        try:
            self._run(claimed)
        finally:
            # After an unforeseen error, these leases must lapse, so that the jobs run again.
            self._leases.release(attempts)
            self._reuse.forget(attempts)

    def _run(self, waiting: dict[Attempt, Json]) -> None:
        pending = {attempt.outcome: attempt for attempt in waiting}
        admitted: dict[Attempt, Json] = {}
        while pending:
            if starting := self._isolation.admit(list(waiting)):
                self._leases.mark_suspects_started(starting)
                admitted |= {attempt: waiting.pop(attempt) for attempt in starting}
            if admitted:
                self._reuse.submit(self._prepare_some(admitted))
            timeout_s = 0 if admitted else RETRY_S if waiting else None
            settled, _ = wait(pending, timeout_s, return_when=FIRST_COMPLETED)
            if attempts := [pending.pop(outcome) for outcome in settled]:
                self._leases.store(attempts)
                self._reuse.forget(attempts)

    def _prepare_some(self, claimed: dict[Attempt, Json]) -> dict[Attempt, Prepared]:
        prepared, batch = {}, EventBatch()
        deadline = time.monotonic() + _PREPARE_SLICE_S
        while claimed and time.monotonic() < deadline:
            attempt = next(iter(claimed))
            body = claimed.pop(attempt)
            try:
                if attempt.job.kind not in self._runner.kinds:
                    raise wrong_kind(attempt.job.model, attempt.job.kind)
                if not attempt.outcome.done():
                    with self._deadlines.watching(attempt.job.id):
                        job = self._runner.prepare(attempt.job, body)
                    if not attempt.job.batch_id and not self._runner.accepts_late:
                        batch.fragments += self._begin(attempt, job)
                    prepared[attempt] = job
            except InferqError as error:
                attempt.fail(error)
            except Exception as error:
                log_failure(log, f"Could not prepare {attempt.job.id}", error)
                attempt.fail(InferqError(f"The request could not be prepared: {error!r}", "engine_error"))
        self._leases.publish(batch)
        return prepared

    def _begin(self, attempt: Attempt, job: Prepared) -> list[events.Fragment]:
        """Take over what earlier attempts have sent, if the job can continue from it."""
        if not isinstance(job, Resumable):
            return attempt.begin(None, [])
        logged = []
        if attempt.job.attempts > 1:
            with suppress(RedisError):
                logged = events.read_log(self._redis, attempt.job.id, 0, 0)
        fragments = attempt.begin(job.fingerprint, logged)
        if inherited := [fragment.data for fragment in fragments[1:]]:
            job.resume(inherited)
        return fragments
