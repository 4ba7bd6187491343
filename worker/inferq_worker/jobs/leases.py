"""The jobs that this worker holds: claiming them, keeping them, and storing their outcomes."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from redis import Redis, RedisError
from sqlalchemy import Connection
from tenacity import wait_fixed

from inferq_shared import jsontext
from inferq_shared.errors import InferqError
from inferq_shared.limits import too_large
from inferq_shared.process import Loop
from inferq_shared.protocol.jobs import Json, Outcome
from inferq_shared.protocol.kinds import KINDS
from inferq_shared.redis.connection import messages
from inferq_shared.redis.events import CANCEL_CHANNEL, EventBatch
from inferq_shared.retries import retrying
from inferq_shared.store import jobs, transitions, workers
from inferq_shared.store.database import Database
from inferq_shared.store.dialects import Lock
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
        self._claim = partial(transitions.claim, worker_id=worker.id, lease_s=lease_s)
        self._stopping = False
        self._drained = False
        self._renewed_at = time.time()
        self._beat_at = time.monotonic(), time.process_time()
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
        claimed = [] if self._stopping else self._database.write_merged(Lock.OWN_JOBS, self._claim, job_ids)
        attempts = {Attempt(job, suspicion): body for job, body, suspicion in filter(None, claimed)}
        self._held.update(attempts)
        if self._drained:
            for attempt in attempts:
                attempt.hand_back()
        return attempts

    def store(self, attempts: list[Attempt]) -> None:
        """Store settled attempts' outcomes, waiting for the database if it is away."""
        outcomes = [_within_limit(attempt.outcome.result()) for attempt in attempts]
        ended = [outcome.job.id for outcome, ends in zip(outcomes, self._finish(outcomes), strict=True) if ends]
        self.release(attempts)
        self.publish(EventBatch(ended_job_ids=ended + self._ended_elsewhere(attempts, ended), wake_dispatch=True))
        for outcome in outcomes:
            # An error's message may quote the prompt, so only its code is logged.
            if outcome.job.id in ended and (outcome.error or not outcome.job.batch_id):
                log.info("%s %s", outcome.job.id, f"failed: {outcome.error['code']}" if outcome.error else "succeeded")

    def release(self, attempts: list[Attempt]) -> None:
        for attempt in attempts:
            attempt.hand_back()
        self._held.difference_update(attempts)

    def mark_suspects_started(self, attempts: list[Attempt]) -> None:
        """A crash counts against a suspect only from here on."""
        if suspects := [attempt for attempt in attempts if attempt.suspicion.group_limit]:
            try:
                self._database.write_under(Lock.OWN_JOBS, transitions.mark_suspects_started, [s.key for s in suspects])
            except InferqError:
                for suspect in suspects:
                    suspect.hand_back()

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

        def store() -> list[bool]:
            if any(outcome.result for outcome in outcomes):
                self._database.require_room()
            return self._database.write_merged(Lock.OWN_JOBS, transitions.finish, outcomes)

        try:
            return until_stored(store)
        except InferqError:
            return [False] * len(outcomes)

    def _ended_elsewhere(self, attempts: list[Attempt], ended: list[str]) -> list[str]:
        """A cancelled job's last tokens may have made its replay log again, after the gateway had deleted it."""
        if others := {attempt.job.id for attempt in attempts if not attempt.job.batch_id}.difference(ended):
            with suppress(InferqError):
                return list(others - self._database.read(jobs.unfinished_among, others))
        return []

    def _renew(self) -> None:
        held, starved = list(self._held), self._was_starved()
        self._worker.details |= {"jobs": len(held), "memory_bytes": resident_bytes()}

        def renew(connection: Connection) -> set[tuple[str, int]]:
            workers.announce(connection, self._worker, self._lease_s)
            return transitions.renew(connection, [attempt.key for attempt in held], self._lease_s) if held else set()

        kept = self._database.write_under(Lock.OWN_JOBS, renew)
        lost = [attempt for attempt in held if attempt.key not in kept and not attempt.outcome.done()]
        for attempt in lost:
            attempt.hand_back()
        if lost and not starved and time.time() - self._renewed_at > self._lease_s:
            self._database.write(transitions.restore_suspicion, {attempt.job.id: attempt.suspicion for attempt in lost})
        self._renewed_at = time.time()

    def _was_starved(self) -> bool:
        """Whether native code kept the heartbeat from running. Unlike a suspension, that may be a job's doing."""
        before, self._beat_at = self._beat_at, (time.monotonic(), time.process_time())
        waited_s, computed_s = (now - then for now, then in zip(self._beat_at, before, strict=True))
        return waited_s > self._lease_s and computed_s > waited_s / 2

    def _listen_for_cancellations(self, redis: Redis) -> None:
        """A cancelled job is one whose lease cannot be renewed. The message only makes that show sooner."""
        with suppress(RedisError):
            for _ in messages(redis, CANCEL_CHANNEL):
                if self._held:
                    self._heartbeat.wake()


def _within_limit(outcome: Outcome) -> Outcome:
    limit = KINDS[outcome.job.kind].max_result_bytes
    if outcome.result and len(jsontext.dump(outcome.result)) > limit:
        return Outcome(outcome.job, error=too_large("result", limit).to_json())
    return outcome
