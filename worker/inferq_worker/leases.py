"""The jobs that this worker holds: claiming them, keeping them, and storing their outcomes."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress

from redis import Redis, RedisError
from sqlalchemy import Connection

from inferq_shared.errors import InferqError
from inferq_shared.events import CANCEL_CHANNEL, News
from inferq_shared.jobs import Json
from inferq_shared.process import Loop
from inferq_shared.store import jobs, workers
from inferq_shared.store.database import Database
from inferq_shared.store.workers import Worker
from inferq_worker.attempt import Attempt
from inferq_worker.hardware import resident_bytes

log = logging.getLogger(__name__)


class Leases:
    def __init__(self, database: Database, worker: Worker, lease_s: float, publish: Callable[[News], None]) -> None:
        self._database = database
        self._worker = worker
        self._lease_s = lease_s
        self.publish = publish
        self._held: set[Attempt] = set()
        self._stopping = False
        self._heartbeat = Loop("heartbeat", self._renew, lease_s / 3)

    def start(self, redis: Redis) -> None:
        self._heartbeat.start()
        Loop("cancellations", lambda: self._listen_for_cancellations(redis), interval_s=1).start()

    def set_state(self, state: str, **details: str) -> None:
        self._worker.details |= details
        self._worker.state = state
        # The heartbeat repeats this if the database is away.
        with suppress(InferqError):
            self._renew()
        self.publish(News(wake_dispatch=True))

    def claim(self, job_ids: list[str]) -> dict[Attempt, Json]:
        """If this fails, the jobs are still queued, and rescue sends them again."""
        claimed = [] if self._stopping else self._database.write(jobs.claim, job_ids, self._lease_s)
        attempts = {Attempt(job): body for job, body in claimed}
        self._held.update(attempts)
        if self._stopping:
            self.hand_back()
        return attempts

    def store(self, attempts: list[Attempt]) -> None:
        """Store settled attempts' outcomes, waiting for the database if it is away."""
        try:
            ended = self._finish(attempts)
        finally:
            self._held.difference_update(attempts)
        self.publish(News(ended_job_ids=ended, wake_dispatch=any(attempt.job.batch_id for attempt in attempts)))

    def hand_back(self) -> None:
        """Give up every job, and take no more."""
        self._stopping = True
        for attempt in list(self._held):
            attempt.give_up()

    def _finish(self, attempts: list[Attempt]) -> list[str]:
        while True:
            try:
                return self._database.write(jobs.finish, [attempt.outcome.result() for attempt in attempts])
            except InferqError as error:
                if self._stopping:
                    raise
                log.warning("A result is waiting to be stored. %s", error)
                time.sleep(1)

    def _renew(self) -> None:
        held = list(self._held)
        self._worker.details |= {"jobs": len(held), "memory_bytes": resident_bytes()}

        def renew(connection: Connection) -> set[tuple[str, int]]:
            workers.announce(connection, self._worker, self._lease_s)
            return jobs.renew(connection, [attempt.key for attempt in held], self._lease_s) if held else set()

        kept = self._database.write(renew)
        for attempt in held:
            if attempt.key not in kept:
                attempt.give_up()

    def _listen_for_cancellations(self, redis: Redis) -> None:
        """A cancelled job is one whose lease cannot be renewed. The message only makes that show sooner."""
        with suppress(RedisError), redis.pubsub(ignore_subscribe_messages=True) as subscription:
            subscription.subscribe(CANCEL_CHANNEL)
            while True:
                if subscription.get_message(timeout=60) and self._held:
                    self._heartbeat.wake()
