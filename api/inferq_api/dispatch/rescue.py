"""Finds jobs that nothing would otherwise run: in a dead worker's lease, or missing from Redis."""

import logging
import time

from inferq_api.catalog import Catalog
from inferq_api.dispatch.outbox import Outbox
from inferq_shared.broker import Broker, model_queue, worker_queue
from inferq_shared.store import jobs, queues
from inferq_shared.store.database import Database

log = logging.getLogger(__name__)

# After a gap in which the database may have been away, living workers get this long to renew their leases.
_OUTAGE_S = 3


class Rescue:
    """Sending a job twice is harmless, since only one claim succeeds. So every doubt is settled by sending."""

    def __init__(self, database: Database, broker: Broker, outbox: Outbox) -> None:
        self._database = database
        self._broker = broker
        self._outbox = outbox
        self._oldest: dict[str, str] = {}
        self._ran_at = self._patient_until = -float("inf")

    def run(self, catalog: Catalog) -> None:
        for model in catalog.names:
            if error := catalog.load_error(model):
                self._database.write(jobs.fail_queued, model, error)
        now = time.monotonic()
        if now - self._ran_at > _OUTAGE_S:
            self._patient_until = now + _OUTAGE_S
        self._ran_at = now
        if now >= self._patient_until:
            self._requeue_expired()
        self._find_lost({worker_queue(worker.id) for worker in catalog.workers})

    def _requeue_expired(self) -> None:
        if not self._database.read(jobs.has_expired_leases):
            return
        requeued = self._database.write(jobs.requeue_expired)
        log.warning("A worker went silent. %d of its jobs will run again.", len(requeued))
        for job_id, queue, priority in requeued:
            if queue:
                self._outbox.put_first(queue, [(job_id, priority)])

    def _find_lost(self, live_worker_queues: set[str]) -> None:
        backlogs = self._database.read(queues.backlogs)
        before, self._oldest = self._oldest, {queue: oldest for queue, _, oldest in backlogs}
        for queue, count, oldest in backlogs:
            # A lost job sooner or later becomes the oldest and stays so. Only then is Redis worth reading.
            if before.get(queue) != oldest:
                continue
            holds_lines = not queue.startswith(model_queue(""))
            if holds_lines and queue not in live_worker_queues:
                self._broker.discard(queue)
            unsent = self._outbox.job_ids(queue)
            if self._broker.count_messages(queue) + sum(map(len, unsent)) >= count:
                continue
            # Redis first: a job that is claimed between the two reads then does not look lost.
            present = self._broker.waiting_job_ids(queue).union(*unsent)
            lost = [job for job in self._database.read(queues.waiting, queue) if job.id not in present]
            if not holds_lines:
                self._outbox.put_first(queue, [(job.id, job.priority) for job in lost])
            elif lost:
                self._database.write(queues.hold_back, queue, [job.id for job in lost])
