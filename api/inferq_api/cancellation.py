"""Ending or moving jobs and batches at a caller's request."""

from collections.abc import Collection
from contextlib import suppress

from redis import Redis, RedisError
from sqlalchemy import Connection

from inferq_shared.protocol.jobs import Job, Kind
from inferq_shared.protocol.kinds import KINDS
from inferq_shared.redis import events
from inferq_shared.store import batches, queues, transitions
from inferq_shared.store.batches import Batch
from inferq_shared.store.database import Database
from inferq_shared.store.slices import in_slices


class Canceller:
    def __init__(self, database: Database, redis: Redis) -> None:
        self._database = database
        self._redis = redis

    def cancel_job(self, job_id: str, owner: str) -> Job:
        job = self._database.write(transitions.cancel, job_id, owner)
        self.announce([job_id])
        return job

    def delete_job(self, job_id: str, owner: str) -> None:
        if not self._database.write(transitions.remove, job_id, owner).ended:
            self.announce([job_id])

    def cancel_batch(self, batch_id: str, owner: str) -> Batch:
        batch, job_ids = self._database.write(batches.cancel, batch_id, owner)
        self.announce(job_ids)
        return batch

    def cancel_waiting(self, model: str, owner: str | None) -> int:
        """Cancel a model's held-back jobs: one owner's, or everybody's. Returns their number."""

        def cancel_some(connection: Connection, _: int, limit: int) -> int:
            return transitions.cancel_all(connection, queues.held_back_ids(connection, model, owner, KINDS, limit))

        count = sum(in_slices(self._database, cancel_some))
        self.announce([])
        return count

    def move_waiting(self, model: str, owner: str | None, target: str, kinds: Collection[Kind]) -> int:
        """Give another model the held-back jobs of these kinds. Returns their number."""

        def move_some(connection: Connection, _: int, limit: int) -> int:
            return queues.move(connection, queues.held_back_ids(connection, model, owner, kinds, limit), target)

        count = sum(in_slices(self._database, move_some))
        self.announce([])
        return count

    def announce(self, ended_job_ids: list[str]) -> None:
        """Tell workers and subscribers now. Without Redis they find out from the database a moment later."""
        with suppress(RedisError):
            self._redis.publish(events.CANCEL_CHANNEL, "")
            events.publish(self._redis, events.EventBatch(ended_job_ids=ended_job_ids, wake_dispatch=True))
