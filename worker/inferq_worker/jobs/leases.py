"""The jobs that this worker holds: claiming them, keeping them, and storing their outcomes."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from redis import Redis, RedisError
from sqlalchemy import Connection
from tenacity import wait_fixed

from inferq_shared.errors import InferqError
from inferq_shared.process import Loop
from inferq_shared.protocol.jobs import Json, Outcome
from inferq_shared.redis.events import CANCEL_CHANNEL, EventBatch
from inferq_shared.retries import retrying
from inferq_shared.store import jobs, workers
from inferq_shared.store.database import Database
from inferq_shared.store.workers import Worker, WorkerState
from inferq_worker.jobs.attempt import Attempt
from inferq_worker.machine.memory import resident_bytes

log = logging.getLogger(__name__)


class Leases:
    def __init__(
        self, database: Database, worker: Worker, lease_s: float, publish: Callable[[EventBatch], None]
    ) -> None:
        self._database = database
        self._worker = worker
        self._lease_s = lease_s
        self.publish = publish
        self._held: set[Attempt] = set()
        self._claim = partial(jobs.claim, lease_s=lease_s)
        self._stopping = False
        self._drained = False
        self._heartbeat = Loop("heartbeat", self._renew, lease_s / 3)

    def start(self, redis: Redis) -> None:
        self._heartbeat.start()
        Loop("cancellations", lambda: self._listen_for_cancellations(redis), interval_s=1).start()

    def set_state(self, state: WorkerState) -> None:
        self._worker.state = state
        # The heartbeat repeats this if the database is away.
        with suppress(InferqError):
            self._renew()
        self.publish(EventBatch(wake_dispatch=True))

    def claim(self, job_ids: list[str]) -> dict[Attempt, Json]:
        """If this fails, the jobs are still queued, and rescue sends them again."""
        claimed = [] if self._stopping else self._database.write_merged(self._claim, job_ids)
        attempts = {Attempt(job): body for job, body in filter(None, claimed)}
        self._held.update(attempts)
        if self._drained:
            for attempt in attempts:
                attempt.hand_back()
        return attempts

    def store(self, attempts: list[Attempt]) -> None:
        """Store settled attempts' outcomes, waiting for the database if it is away."""
        outcomes = [attempt.outcome.result() for attempt in attempts]
        ended = [outcome.job.id for outcome, ends in zip(outcomes, self._finish(outcomes), strict=True) if ends]
        self.release(attempts)
        self.publish(EventBatch(ended_job_ids=ended, wake_dispatch=any(attempt.job.batch_id for attempt in attempts)))
        for outcome in outcomes:
            # An error's message may quote the prompt, so only its code is logged.
            if outcome.job.id in ended and (outcome.error or not outcome.job.batch_id):
                log.info("%s %s", outcome.job.id, f"failed: {outcome.error['code']}" if outcome.error else "succeeded")

    def release(self, attempts: list[Attempt]) -> None:
        for attempt in attempts:
            attempt.hand_back()
        self._held.difference_update(attempts)

    def mark_running_alone(self, attempt: Attempt) -> None:
        """Record that the job is about to run alone, so that a crash now counts against it."""
        try:
            self._database.write(jobs.mark_running_alone, attempt.job)
        except InferqError:
            attempt.hand_back()

    def drain(self, seconds: float) -> None:
        """Take no more jobs, and after a time give up those that are left."""
        self._stopping = True
        self._worker.state = "draining"
        self._heartbeat.wake()
        time.sleep(seconds)
        self._drained = True
        for attempt in list(self._held):
            attempt.hand_back()

    def _finish(self, outcomes: list[Outcome]) -> list[bool]:
        warning = f"The outcome of {outcomes[0].job.id} is waiting to be stored."
        until_stored = retrying(["unavailable"], wait_fixed(0.5), stop=lambda _: self._drained, warning=warning)
        try:
            return until_stored(self._database.write_merged, jobs.finish, outcomes)
        except InferqError:
            return [False] * len(outcomes)

    def _renew(self) -> None:
        held = list(self._held)
        self._worker.details |= {"jobs": len(held), "memory_bytes": resident_bytes()}

        def renew(connection: Connection) -> set[tuple[str, int]]:
            workers.announce(connection, self._worker, self._lease_s)
            return jobs.renew(connection, [attempt.key for attempt in held], self._lease_s) if held else set()

        kept = self._database.write(renew)
        for attempt in held:
            if attempt.key not in kept:
                attempt.hand_back()

    def _listen_for_cancellations(self, redis: Redis) -> None:
        """A cancelled job is one whose lease cannot be renewed. The message only makes that show sooner."""
        with suppress(RedisError), redis.pubsub(ignore_subscribe_messages=True) as subscription:
            subscription.subscribe(CANCEL_CHANNEL)
            while True:
                if subscription.get_message(timeout=60) and self._held:
                    self._heartbeat.wake()
