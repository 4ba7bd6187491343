"""The gateway's shared parts, and the job operations that several routes use."""

import asyncio
import hashlib
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Annotated, Any

from fastapi import Depends, Header, Request
from pydantic import Field
from redis import RedisError

from inferq_api.catalog import Catalog
from inferq_api.dispatch.batch_files import BatchFiles
from inferq_api.dispatch.dispatcher import Dispatcher
from inferq_api.http import Metadata
from inferq_api.hub import Hub
from inferq_shared import events
from inferq_shared.body import Body
from inferq_shared.broker import Broker, connect_redis
from inferq_shared.ids import new_id
from inferq_shared.jobs import DEFAULT_PRIORITY, LAST_PRIORITY, Job, Json
from inferq_shared.requests import Kind
from inferq_shared.settings import Settings
from inferq_shared.store import jobs, workers
from inferq_shared.store.database import open_database


class Submission(Body):
    kind: Kind
    request: Json
    priority: int = Field(DEFAULT_PRIORITY, ge=0, le=LAST_PRIORITY, description="0 runs first.")
    timeout_s: float | None = Field(None, gt=0, description="Counted from when the model starts on the job.")
    metadata: Metadata | None = None


class Gateway:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.database = open_database(settings)
        self.redis = connect_redis(settings.broker_url)
        self.batch_files = BatchFiles(self.database, self.catalog, on_lines_added=lambda: self.dispatcher.wake())
        self.dispatcher: Dispatcher = Dispatcher(
            self.database, Broker(settings.broker_url), self.catalog, on_batch_due=self.batch_files.wake
        )
        self.hub = Hub(self.database, self.redis, settings.broker_url, wake_dispatch=self.dispatcher.wake)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self.dispatcher.start()
        self.batch_files.start()
        listening = asyncio.create_task(self.hub.run())
        yield
        listening.cancel()
        self.dispatcher.stop()
        self.batch_files.stop()

    def catalog(self) -> Catalog:
        return Catalog(self.settings.models, self.database.read(workers.known))

    def submit(self, submission: Submission, idempotency_key: str | None) -> Job:
        """Once this returns, the job is on disk and will end, whatever becomes of Redis."""
        kind, model = self.catalog().admit(submission.kind, submission.request)
        idempotency = None
        if idempotency_key:
            canonical = json.dumps(submission.model_dump(exclude_defaults=True), sort_keys=True)
            idempotency = jobs.Idempotency(idempotency_key, hashlib.sha256(canonical.encode()).hexdigest())
        values = {**submission.model_dump(exclude={"request"}), "id": new_id("job_"), "kind": kind, "model": model}
        job, new = self.database.write(jobs.submit, values, submission.request, idempotency)
        if new:
            self.dispatcher.send(job)
        return job

    def cancel(self, job_id: str) -> Job:
        job = self.database.write(jobs.cancel, job_id)
        self.announce_ended([job_id])
        return job

    def delete(self, job_id: str) -> None:
        if not self.database.write(jobs.remove, job_id).ended:
            self.announce_ended([job_id])
        with suppress(RedisError):
            events.delete_log(self.redis, job_id)

    def announce_ended(self, job_ids: list[str]) -> None:
        """Tell workers and subscribers now. Without Redis they find out from the database a moment later."""
        with suppress(RedisError):
            self.redis.publish(events.CANCEL_CHANNEL, "")
            events.publish(self.redis, events.News(ended_job_ids=job_ids, wake_dispatch=True))


async def _gateway(request: Request) -> Any:
    return request.app.state.gateway


TheGateway = Annotated[Gateway, Depends(_gateway)]
IdempotencyKey = Annotated[str | None, Header(max_length=255)]
