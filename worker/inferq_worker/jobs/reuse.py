"""Answers repeated jobs without the model: from the store, or from an equal line of the same batch."""

import threading
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Generic

from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Json, Outcome
from inferq_shared.protocol.kinds import KINDS
from inferq_shared.store import jobs
from inferq_shared.store.database import Database
from inferq_worker.jobs.attempt import Attempt
from inferq_worker.jobs.runner import Prepared, Runner


class Reuse(Generic[Prepared]):
    def __init__(self, database: Database, runner: Runner[Prepared], max_age_s: float) -> None:
        self._database = database
        self._runner = runner
        self._max_age_s = max_age_s
        # The line that is computing each (batch, answer key), until its result is in the store.
        self._leaders: dict[tuple[str, str], Attempt] = {}
        self._lock = threading.RLock()

    def submit(self, prepared: dict[Attempt, Prepared]) -> None:
        """Settle the attempts whose answer is known, and run the rest. They are all of one batch, or of none."""
        for attempt, job in prepared.items():
            attempt.answer_key = job.answer_key
        with self._lock:
            stored = {}
            if keys := {attempt.answer_key for attempt in prepared if attempt.answer_key}:
                with suppress(InferqError):
                    batch_id = next(iter(prepared)).job.batch_id
                    stored = self._database.read(jobs.results_by_answer_key, keys, self._max_age_s, batch_id)
            for attempt in prepared:
                if attempt.answer_key in stored and not attempt.has_output:
                    _copy(stored[attempt.answer_key], attempt)
            self._run({attempt: job for attempt, job in prepared.items() if not attempt.outcome.done()})

    def forget(self, stored: list[Attempt]) -> None:
        with self._lock:
            for attempt in stored:
                if (key := _batch_key(attempt)) and self._leaders.get(key) is attempt:
                    del self._leaders[key]

    def _run(self, prepared: dict[Attempt, Prepared]) -> None:
        leading = {}
        for attempt, job in prepared.items():
            key = _batch_key(attempt)
            leader = self._leaders.setdefault(key, attempt) if key else attempt
            if leader is attempt:
                leading[attempt] = job
            else:
                leader.outcome.add_done_callback(partial(self._follow, attempt, job))
        self._runner.submit(leading)

    def _follow(self, attempt: Attempt, job: Prepared, leader: Future[Outcome]) -> None:
        if result := leader.result().result:
            _copy(result, attempt)
        else:
            self._runner.submit({attempt: job})


def _batch_key(attempt: Attempt) -> tuple[str, str] | None:
    return (attempt.job.batch_id, attempt.answer_key) if attempt.job.batch_id and attempt.answer_key else None


def _copy(result: Json, attempt: Attempt) -> None:
    # A copy has no key, so that it does not prolong the original's life.
    attempt.answer_key = None
    attempt.succeed(KINDS[attempt.job.kind].reused(attempt.job, result))
