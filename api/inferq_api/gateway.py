"""The gateway's shared parts, and the job operations that several routes use."""

import asyncio
import hashlib
import json
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import Annotated, Any

from fastapi import Depends, Header, Request
from pydantic import Field
from redis import RedisError

from inferq_api.catalog import Catalog, examine
from inferq_api.depths import Depths
from inferq_api.dispatch.batch_files import BatchFiles
from inferq_api.dispatch.dispatcher import Dispatcher
from inferq_api.dispatch.webhooks import Webhooks
from inferq_api.http import Metadata, WebhookUrl, promptly
from inferq_api.hub import Hub
from inferq_api.previews import Previews
from inferq_api.quota import Quota
from inferq_shared import events
from inferq_shared.body import Body
from inferq_shared.broker import Broker, connect_redis
from inferq_shared.errors import InferqError
from inferq_shared.ids import new_id
from inferq_shared.jobs import DEFAULT_PRIORITY, LAST_PRIORITY, Job, Json
from inferq_shared.process import Loop
from inferq_shared.requests import Kind, parse_request
from inferq_shared.requests import Request as ParsedRequest
from inferq_shared.settings import Settings
from inferq_shared.store import jobs, pruning, workers
from inferq_shared.store.database import open_database


class Submission(Body):
    kind: Kind
    request: Json
    priority: int = Field(DEFAULT_PRIORITY, ge=0, le=LAST_PRIORITY, description="0 runs first.")
    timeout_s: float | None = Field(None, gt=0, description="Counted from when the model starts on the job.")
    metadata: Metadata | None = None
    webhook_url: WebhookUrl | None = None


class Gateway:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.database = open_database(settings)
        self.redis = connect_redis(settings.broker_url)
        self._last_catalog: Catalog | None = None
        self.quota = Quota(self.database, settings.max_unfinished_jobs)
        self.depths = Depths(self.database)
        self.previews = Previews(self.database)
        self.webhooks = Webhooks(self.database, settings)
        # The more submissions wait together, the more of them one commit takes.
        self._submitting = ThreadPoolExecutor(64)
        self.batch_files = BatchFiles(
            self.database, self.catalog, self.quota, on_lines_added=lambda: self.dispatcher.wake()
        )
        self.dispatcher: Dispatcher = Dispatcher(
            self.database, Broker(settings.broker_url), self.catalog, on_batch_due=self.batch_files.wake
        )
        self.hub = Hub(self.database, self.redis, settings, wake_dispatch=self.dispatcher.wake)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self.dispatcher.start()
        self.batch_files.start()
        if keep_s := self.settings.keep_results_s:
            Loop("pruning", lambda: self._prune(keep_s), interval_s=min(60, keep_s)).start()
        background = [asyncio.create_task(self.hub.run()), asyncio.create_task(self.webhooks.run())]
        yield
        for task in background:
            task.cancel()
        self.dispatcher.stop()
        self.batch_files.stop()

    def _prune(self, keep_s: float) -> None:
        while self.database.write(pruning.prune_some, keep_s):
            # Let other processes have the write lock in between.
            time.sleep(0.1)
        self.batch_files.wake()

    def catalog(self) -> Catalog:
        self._last_catalog = Catalog(self.settings.models, self.database.read(workers.known))
        return self._last_catalog

    def _choose_model(self, kind: Kind, wanted: str | None) -> str:
        """The dispatcher reads the catalog every second. That is fresh enough to accept a job by, not to refuse one."""
        if self._last_catalog and wanted:
            with suppress(InferqError):
                return self._last_catalog.choose(kind, wanted)
        return self.catalog().choose(kind, wanted)

    async def submit(
        self, submission: Submission, owner: str, idempotency_key: str | None, parsed: ParsedRequest | None = None
    ) -> Job:
        """Once this returns, the job is on disk and will end, whatever becomes of Redis.

        `parsed` is the submission's request, if the route has validated it already.
        """
        storing = self._submitting.submit(self._submit, submission, owner, idempotency_key, parsed)
        return await promptly(asyncio.wrap_future(storing))

    def _submit(
        self, submission: Submission, owner: str, idempotency_key: str | None, parsed: ParsedRequest | None
    ) -> Job:
        self.webhooks.check(submission.webhook_url)
        parsed = parsed or parse_request(submission.kind, submission.request)
        kind = examine(submission.kind, parsed)
        model = self._choose_model(kind, parsed.model)
        self.quota.take(owner, 1)
        idempotency = None
        if idempotency_key:
            canonical = json.dumps(submission.model_dump(exclude_defaults=True), sort_keys=True)
            idempotency = jobs.Idempotency(idempotency_key, hashlib.sha256(canonical.encode()).hexdigest())
        values = submission.model_dump(exclude={"request"})
        values |= {"id": new_id("job_"), "kind": kind, "model": model, "owner": owner}
        job, new = self.database.write(jobs.submit, values, submission.request, idempotency)
        if new:
            self.dispatcher.send(job)
        return job

    def cancel(self, job_id: str, owner: str) -> Job:
        job = self.database.write(jobs.cancel, job_id, owner)
        self.announce_ended([job_id])
        return job

    def delete(self, job_id: str, owner: str) -> None:
        if not self.database.write(jobs.remove, job_id, owner).ended:
            self.announce_ended([job_id])

    def announce_ended(self, job_ids: list[str]) -> None:
        """Tell workers and subscribers now. Without Redis they find out from the database a moment later."""
        with suppress(RedisError):
            self.redis.publish(events.CANCEL_CHANNEL, "")
            events.publish(self.redis, events.News(ended_job_ids=job_ids, wake_dispatch=True))


async def _gateway(request: Request) -> Any:
    return request.app.state.gateway


TheGateway = Annotated[Gateway, Depends(_gateway)]
IdempotencyKey = Annotated[str | None, Header(max_length=255)]
