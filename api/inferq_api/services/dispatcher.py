"""Assigns held-back jobs to workers, and sends their ids to Celery. It has a thread, so no request waits for Redis."""

import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cachetools import LRUCache
from sqlalchemy import Connection

from inferq_api.services.allocation import Load
from inferq_shared.process import Loop
from inferq_shared.protocol.fair_share import Flow
from inferq_shared.protocol.jobs import BATCH_PRIORITY
from inferq_shared.redis.broker import Broker
from inferq_shared.store import batches, queues, workers
from inferq_shared.store.database import Database
from inferq_shared.store.dialects import Lock
from inferq_shared.store.queues import Candidate

_RESCUE_INTERVAL_S = 1
# After a round that sent something. What ends or arrives meanwhile is then handled together.
_PAUSE_S = 0.005
_MOST_SINGLES_A_FLOW = 256


class Message(NamedTuple):
    worker_id: str
    job_ids: list[str]


class Dispatcher:
    def __init__(
        self, database: Database, broker: Broker, rescue: Callable[[], None], on_batch_due: Callable[[], None]
    ) -> None:
        self._database = database
        self._broker = broker
        self._rescue = rescue
        self._on_batch_due = on_batch_due
        self._rescue_at = 0.0
        # For round-robin: when each key, and each batch in progress, was last given a job.
        self._clock = itertools.count(1)
        self._served_at: LRUCache[str, int] = LRUCache(10_000)
        loop = Loop("dispatch", self._run_once, _RESCUE_INTERVAL_S)
        self.start, self.stop, self.wake = loop.start, loop.stop, loop.wake

    def _run_once(self) -> None:
        if time.monotonic() >= self._rescue_at:
            self._rescue_at = time.monotonic() + _RESCUE_INTERVAL_S * 0.9
            self._rescue()
        plans = self._database.read(self._plan)
        for model, messages in plans.items():
            self._send(model, messages)
        if self._database.read(batches.any_to_finish):
            self._on_batch_due()
        if plans:
            time.sleep(_PAUSE_S)

    def _send(self, model: str, messages: list[Message]) -> None:
        by_worker: defaultdict[str, list[str]] = defaultdict(list)
        for worker_id, job_ids in messages:
            by_worker[worker_id] += job_ids
        assigned = self._database.write_under(Lock.INTAKE, queues.assign, model, by_worker)
        for worker_id, job_ids in messages:
            if ours := [job_id for job_id in job_ids if job_id in assigned]:
                self._broker.send(worker_id, ours)

    def _plan(self, connection: Connection) -> dict[str, list[Message]]:
        if not (models := queues.waiting_models(connection)):
            return {}
        ready = [w for w in workers.known(connection) if w.alive and w.state == "ready" and w.model in models]
        loads = {worker.id: Load(worker.id, worker.capacity) for worker in ready}
        for holding in queues.holdings(connection):
            if load := loads.get(holding.worker_id):
                load.add(holding.flow, holding.width, holding.number)
        return {
            model: messages
            for model in {worker.model for worker in ready}
            if (messages := self._plan_model(connection, model, [loads[w.id] for w in ready if w.model == model]))
        }

    def _plan_model(self, connection: Connection, model: str, loads: list[Load]) -> list[Message]:
        most = 2 * sum(load.slots for load in loads)
        singles = queues.waiting_singles(connection, model, min(most, _MOST_SINGLES_A_FLOW))
        batch_ids: defaultdict[Flow, list[str]] = defaultdict(list)
        for batch_id, owner in queues.waiting_batches(connection, model).items():
            batch_ids[Flow(BATCH_PRIORITY, owner)].append(batch_id)
        waiting = {flow: sum(job.width for job in jobs) for flow, jobs in singles.items()} | dict.fromkeys(
            batch_ids, most
        )
        waiting = dict(sorted(waiting.items(), key=lambda item: (item[0].priority, self._last_served(item[0].owner))))
        for load in loads:
            load.find_room(waiting)
        messages: list[Message] = []
        for flow in waiting:
            if flow in singles:
                dealt = list(_deal_singles(flow, singles[flow], loads))
            else:
                dealt = list(self._deal_runs(connection, model, flow, batch_ids[flow], loads))
            if dealt:
                self._served_at[flow.owner] = next(self._clock)
            messages += dealt
        return messages

    def _deal_runs(
        self, connection: Connection, model: str, flow: Flow, batch_ids: list[str], loads: list[Load]
    ) -> Iterator[Message]:
        """Runs of neighbouring lines, from a key's batches in turn."""
        taken: Counter[str] = Counter()
        while batch_ids and (load := _best_load(flow, loads)):
            batch_id = min(batch_ids, key=self._last_served)
            self._served_at[batch_id] = next(self._clock)
            limit, run = min(load.room[flow], load.slots), []
            lines = queues.next_lines(connection, model, flow.owner, batch_id, taken[batch_id], limit)
            for line in lines:
                if load.room[flow] > 0:
                    load.add(flow, line.width)
                    run.append(line.id)
            taken[batch_id] += len(run)
            if len(run) == len(lines) < limit:
                batch_ids.remove(batch_id)
            if run:
                yield Message(load.worker_id, run)

    def _last_served(self, name: str) -> int:
        return self._served_at.get(name, 0)


def _deal_singles(flow: Flow, candidates: list[Candidate], loads: list[Load]) -> Iterator[Message]:
    """A message each, so that one job's slow image does not hold up the next."""
    for job in candidates:
        if not (load := _best_load(flow, loads)):
            return
        load.add(flow, job.width)
        yield Message(load.worker_id, [job.id])


def _best_load(flow: Flow, loads: list[Load]) -> Load | None:
    return min((load for load in loads if load.room[flow] > 0), key=lambda load: load.competition(flow), default=None)
