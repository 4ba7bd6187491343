"""Finds jobs that would otherwise not run: in a dead worker's lease, missing from Redis, or without a model."""

import logging
import time
from collections.abc import Callable

from sqlalchemy import Connection

from inferq_api.catalog import Catalog
from inferq_shared.redis.broker import Broker
from inferq_shared.store import queues, transitions
from inferq_shared.store.database import Database

log = logging.getLogger(__name__)

# A longer gap between two checks of the leases may be an outage or a suspension, in which no worker could renew.
_OUTAGE_S = 2
_GRACE_S = 3
# A supervisor needs a moment to see a new job, and to try its failed model again.
_RETRY_NOTICE_S = 0.5


class Rescue:
    def __init__(
        self, database: Database, broker: Broker, lease_s: float, on_ended: Callable[[list[str]], None]
    ) -> None:
        self._database = database
        self._broker = broker
        self._lease_s = lease_s
        self._on_ended = on_ended
        # By the wall clock, which unlike the monotonic one runs on while the machine sleeps.
        self._checked_at = self._resumed_at = self._extended_at = -float("inf")
        self._unclaimed: dict[str, set[str]] = {}
        self._ready: set[str] = set()
        self._reasons: dict[str, str] = {}

    def run(self, catalog: Catalog) -> None:
        if self._database.read(transitions.has_expired_leases):
            self._settle_expired()
        self._note_gap()
        self._checked_at = time.time()
        self._report_waiting(catalog)
        self._find_lost({worker.id for worker in catalog.workers if worker.state == "ready"})

    def _note_gap(self) -> bool:
        if gap := time.time() - self._checked_at > _OUTAGE_S:
            self._resumed_at = time.time()
        return gap

    def _settle_expired(self) -> None:
        def settle(connection: Connection) -> int | None:
            # Judged here, since the wait for the write lock may itself have been the outage. Never twice in a row,
            # so that a gateway that is merely slow still rescues.
            if self._note_gap() and time.time() - self._extended_at > 5 * _GRACE_S:
                transitions.extend_expired(connection, _GRACE_S)
                return None
            # A worker that fell silent while this gateway was down too was stopped with it.
            crashed = time.time() - self._resumed_at > max(self._lease_s, _GRACE_S) + _OUTAGE_S
            return transitions.requeue_expired(connection, crashed)

        if (requeued := self._database.write(settle)) is None:
            self._extended_at = time.time()
        elif requeued:
            log.warning("A worker went silent. %d of its jobs will run again.", requeued)

    def _report_waiting(self, catalog: Catalog) -> None:
        """Log why work waits, and give a load's error to the callers who asked not to wait."""
        before, self._reasons = self._reasons, {}
        for model in self._database.read(queues.waiting_models):
            if waiting := catalog.why_waiting(model):
                self._reasons[model] = waiting["message"]
                if before.get(model) != waiting["message"]:
                    log.warning("Jobs are waiting. %s", waiting["message"])
            error = catalog.load_error(model) if catalog.state(model) == "failed" else None
            if error and (ids := self._database.read(transitions.unwilling_to_wait, model, _RETRY_NOTICE_S)):
                self._on_ended(self._database.write(transitions.fail_queued, ids, error))

    def _find_lost(self, ready: set[str]) -> None:
        """A job that is held back again by mistake is only sent twice, and just one claim succeeds."""
        before, self._unclaimed = self._unclaimed, self._database.read(queues.unclaimed)
        gone, self._ready = self._ready - ready, ready
        for worker_id in self._unclaimed.keys() - ready:
            self._database.write(queues.hold_back, worker_id)
            gone.add(worker_id)
        for worker_id in gone:
            self._broker.discard(worker_id)
        for worker_id in self._unclaimed.keys() & ready:
            # A job is claimed within moments of being sent. Only if it is not is Redis worth reading.
            stale = self._unclaimed[worker_id] & before.get(worker_id, set())
            if stale and (lost := stale - self._broker.waiting_job_ids(worker_id)):
                self._database.write(queues.hold_back, worker_id, lost)
