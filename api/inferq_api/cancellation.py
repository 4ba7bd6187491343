"""Ending jobs and batches at a caller's request."""

from contextlib import suppress

from redis import Redis, RedisError

from inferq_shared.protocol.jobs import Job
from inferq_shared.redis import events
from inferq_shared.store import batches, jobs
from inferq_shared.store.batches import Batch
from inferq_shared.store.database import Database


class Canceller:
    def __init__(self, database: Database, redis: Redis) -> None:
        self._database = database
        self._redis = redis

    def cancel_job(self, job_id: str, owner: str) -> Job:
        job = self._database.write(jobs.cancel, job_id, owner)
        self._announce([job_id])
        return job

    def delete_job(self, job_id: str, owner: str) -> None:
        if not self._database.write(jobs.remove, job_id, owner).ended:
            self._announce([job_id])

    def cancel_batch(self, batch_id: str, owner: str) -> Batch:
        batch, job_ids = self._database.write(batches.cancel, batch_id, owner)
        self._announce(job_ids)
        return batch

    def _announce(self, ended_job_ids: list[str]) -> None:
        """Tell workers and subscribers now. Without Redis they find out from the database a moment later."""
        with suppress(RedisError):
            self._redis.publish(events.CANCEL_CHANNEL, "")
            events.publish(self._redis, events.EventBatch(ended_job_ids=ended_job_ids, wake_dispatch=True))
