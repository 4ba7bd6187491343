"""Accepting a single job: checking it, storing it, and handing it to the dispatcher."""

import asyncio
import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

from pydantic import Field

from inferq_api.catalog import Catalogs
from inferq_api.quota import Quota
from inferq_api.services.dispatcher import Dispatcher
from inferq_api.services.webhooks import Webhooks
from inferq_api.timeouts import with_database_timeout
from inferq_shared.ids import new_id
from inferq_shared.protocol.body import Body, RequestBody
from inferq_shared.protocol.jobs import DEFAULT_PRIORITY, LAST_PRIORITY, Job, Json, Kind
from inferq_shared.protocol.kinds import KINDS
from inferq_shared.store import jobs
from inferq_shared.store.database import Database

WebhookUrl = Annotated[str, Field(max_length=2048)]
Metadata = Annotated[Json, Field(max_length=64)]


class Submission(Body):
    kind: Kind
    request: Json
    priority: int = Field(DEFAULT_PRIORITY, ge=0, le=LAST_PRIORITY, description="0 runs first.")
    timeout_s: float | None = Field(None, gt=0, description="Counted from when the model starts on the job.")
    metadata: Metadata | None = None
    webhook_url: WebhookUrl | None = None


class Submitter:
    def __init__(
        self, database: Database, catalogs: Catalogs, quota: Quota, webhooks: Webhooks, dispatcher: Dispatcher
    ) -> None:
        self._database = database
        self._catalogs = catalogs
        self._quota = quota
        self._webhooks = webhooks
        self._dispatcher = dispatcher
        # The more submissions wait together, the more of them one commit takes.
        self._threads = ThreadPoolExecutor(64)

    async def submit(
        self, submission: Submission, owner: str, idempotency_key: str | None, parsed: RequestBody | None = None
    ) -> Job:
        """Once this returns, the job is on disk and will end, whatever becomes of Redis.

        `parsed` is the submission's request, if the route has validated it already.
        """
        storing = self._threads.submit(self._submit, submission, owner, idempotency_key, parsed)
        return await with_database_timeout(asyncio.wrap_future(storing))

    def _submit(
        self, submission: Submission, owner: str, idempotency_key: str | None, parsed: RequestBody | None
    ) -> Job:
        self._webhooks.check(submission.webhook_url)
        parsed = parsed or KINDS[submission.kind].parse(submission.request)
        kind = KINDS[submission.kind].validate(parsed)
        model = self._catalogs.choose_model(kind, parsed.model)
        self._quota.take(owner, 1)
        idempotency = None
        if idempotency_key:
            canonical = json.dumps(submission.model_dump(exclude_defaults=True), sort_keys=True)
            idempotency = jobs.Idempotency(idempotency_key, hashlib.sha256(canonical.encode()).hexdigest())
        values = submission.model_dump(exclude={"request"})
        values |= {"id": new_id("job_"), "kind": kind, "model": model, "owner": owner}
        job, new = self._database.write(jobs.submit, values, submission.request, idempotency)
        if new:
            self._dispatcher.send(job)
        return job
