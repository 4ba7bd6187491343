"""Finds jobs that nothing would otherwise run: in a dead worker's lease, or missing from Redis."""

import logging
import time
from collections.abc import Sequence

from sqlalchemy import Connection

from inferq_api.catalog import Catalog
from inferq_api.services.outbox import Outbox
from inferq_shared.protocol.queues import model_queue, worker_queue
from inferq_shared.redis.broker import Broker
from inferq_shared.store import jobs, queues
from inferq_shared.store.database import Database

log = logging.getLogger(__name__)

# A longer gap between two checks of the leases may be a database outage, in which no worker could renew.
_OUTAGE_S = 2
_GRACE_S = 3
# Ahead of the backlog: someone may be watching its stream.
_INTERRUPTED_PRIORITY = 0


class Rescue:
    """Sending a job twice is harmless, since only one claim succeeds. So a job that may be lost is sent again."""

    def __init__(self, database: Database, broker: Broker, outbox: Outbox) -> None:
        self._database = database
        self._broker = broker
        self._outbox = outbox
        self._oldest: dict[str, str] = {}
        self._checked_at = self._extended_at = -float("inf")

    def run(self, catalog: Catalog) -> None:
        for model in catalog.names:
            if (error := catalog.load_error(model)) and self._database.read(queues.has_waiting, model):
                self._database.write(jobs.fail_queued, model, error)
        if self._database.read(jobs.has_expired_leases):
            self._settle_expired()
        self._checked_at = time.monotonic()
        self._find_lost({worker_queue(worker.id) for worker in catalog.workers})

    def _settle_expired(self) -> None:
        def settle(connection: Connection) -> Sequence[tuple[str, str | None]] | None:
            # Judged here, since the wait for the write lock may itself have been the outage. Never twice in a row,
            # so that a gateway that is merely slow still rescues.
            now = time.monotonic()
            if now - self._checked_at > _OUTAGE_S and now - self._extended_at > 5 * _GRACE_S:
                jobs.extend_expired(connection, _GRACE_S)
                return None
            return jobs.requeue_expired(connection)

        if (requeued := self._database.write(settle)) is None:
            self._extended_at = time.monotonic()
            return
        log.warning("A worker went silent. %d of its jobs will run again.", len(requeued))
        for job_id, queue in requeued:
            if queue:
                self._outbox.add(queue, _INTERRUPTED_PRIORITY, job_id)

    def _find_lost(self, live_worker_queues: set[str]) -> None:
        backlogs = self._database.read(queues.backlogs)
        before, self._oldest = self._oldest, {queue: oldest for queue, _, oldest in backlogs}
        for queue, count, oldest in backlogs:
            # A lost job sooner or later becomes the oldest and stays so. Only then is Redis worth reading.
            if before.get(queue) != oldest:
                continue
            holds_lines = not queue.startswith(model_queue(""))
            if holds_lines and queue not in live_worker_queues:
                self._broker.queues.discard(queue)
            unsent = self._outbox.job_ids(queue)
            if self._broker.queues.count_messages(queue) + sum(map(len, unsent)) >= count:
                continue
            # Redis first: a job that is claimed between the two reads then does not look lost.
            present = self._broker.queues.waiting_job_ids(queue).union(*unsent)
            lost = [job for job in self._database.read(queues.waiting, queue) if job.id not in present]
            if not holds_lines:
                self._outbox.put_first(
                    queue, [(job.id, _INTERRUPTED_PRIORITY if job.attempts else job.priority) for job in lost]
                )
            elif lost:
                self._database.write(queues.hold_back, queue, [job.id for job in lost])
