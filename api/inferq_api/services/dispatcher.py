"""The one thread that sends to Celery, so that no request waits for Redis."""

import time
from collections.abc import Callable

from inferq_api.catalog import Catalog
from inferq_api.services.outbox import Outbox
from inferq_api.services.rescue import Rescue
from inferq_shared.process import Loop
from inferq_shared.protocol.jobs import BATCH_PRIORITY, Job
from inferq_shared.protocol.queues import model_queue, worker_queue
from inferq_shared.redis.broker import Broker
from inferq_shared.store import batches, queues
from inferq_shared.store.database import Database
from inferq_shared.store.workers import Worker

_RESCUE_INTERVAL_S = 1


class Dispatcher:
    def __init__(
        self, database: Database, broker: Broker, catalog: Callable[[], Catalog], on_batch_due: Callable[[], None]
    ) -> None:
        self._database = database
        self._broker = broker
        self._catalog = catalog
        self._on_batch_due = on_batch_due
        self._outbox = Outbox(broker)
        self._rescue = Rescue(database, broker, self._outbox)
        self._feed_wanted = False
        self._rescue_at = 0.0
        self._loop = Loop("dispatch", self._run_once, _RESCUE_INTERVAL_S)
        self.start, self.stop = self._loop.start, self._loop.stop

    def send(self, job: Job) -> None:
        self._outbox.add(model_queue(job.model), job.priority, job.id)
        self._loop.wake()

    def wake(self) -> None:
        self._feed_wanted = True
        self._loop.wake()

    def _run_once(self) -> None:
        self._outbox.flush()
        if time.monotonic() >= self._rescue_at:
            self._rescue_at = time.monotonic() + _RESCUE_INTERVAL_S * 0.9
            self._feed_wanted = True
            self._rescue.run(self._catalog())
            self._outbox.flush()
        if self._feed_wanted:
            self._feed_wanted = False
            if self._database.read(batches.needing_file_work):
                self._on_batch_due()
            for worker in self._catalog().workers:
                if worker.state == "ready":
                    self._feed(worker)

    def _feed(self, worker: Worker) -> None:
        """Top a worker up with runs of neighbouring lines. The rest of a batch stays in the database."""
        queue = worker_queue(worker.id)
        room = worker.capacity - self._database.read(queues.count_lines, queue)
        while room >= worker.capacity / 4 and (batch_id := self._database.read(queues.next_batch, worker.model)):
            limit = min(room, worker.capacity // 2)
            if job_ids := self._database.write(queues.assign_run, batch_id, worker.model, queue, limit):
                self._broker.send(queue, job_ids, BATCH_PRIORITY)
            room -= len(job_ids)
