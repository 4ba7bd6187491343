"""Accepting a job or a batch: checking it and storing it."""

import asyncio
import hashlib
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from pydantic import Field

from inferq_api.catalog import Catalogs
from inferq_api.quota import Quota
from inferq_api.services.dispatcher import Dispatcher
from inferq_api.services.webhooks import Webhooks
from inferq_api.timeouts import with_database_timeout
from inferq_api.translation import errors_in_own_terms, translate
from inferq_shared import jsontext
from inferq_shared.errors import InferqError
from inferq_shared.ids import new_id
from inferq_shared.protocol.body import Body, RequestBody
from inferq_shared.protocol.jobs import DEFAULT_PRIORITY, LAST_PRIORITY, Job, Json, Kind
from inferq_shared.protocol.kinds import CHAT, KINDS
from inferq_shared.protocol.options import Metadata, WebhookUrl
from inferq_shared.protocol.responses.request import ResponseRequest
from inferq_shared.store import batches, transitions
from inferq_shared.store.batches import Batch, NewBatch
from inferq_shared.store.database import Database
from inferq_shared.store.dialects import Lock
from inferq_shared.store.transitions import Idempotency, NewJob


class Submission(Body):
    kind: Kind
    request: Json
    priority: int = Field(DEFAULT_PRIORITY, ge=0, le=LAST_PRIORITY, description="0 runs first.")
    timeout_s: float | None = Field(None, gt=0, description="Counted from when the model starts on the job.")
    metadata: Metadata | None = None
    webhook_url: WebhookUrl | None = None
    wait_for_model: bool = Field(True, description="If false, the job fails when its model cannot be loaded.")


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
        # A small request may continue a large conversation, which the budget for bodies does not see.
        self._history_threads = ThreadPoolExecutor(8)

    async def submit(
        self, submission: Submission, owner: str, idempotency_key: str | None, parsed: RequestBody | None = None
    ) -> Job:
        """Once this returns, the job is on disk and will end, whatever becomes of Redis.

        `parsed` is the submission's request, if the route has validated it already.
        """
        asked = partial(submission.model_dump, exclude_defaults=True, exclude={"wait_for_model"})
        admit = partial(self._admit, submission, owner, parsed)
        storing = self._threads.submit(self._submit, admit, owner, idempotency_key, asked)
        return await with_database_timeout(asyncio.wrap_future(storing))

    async def submit_response(
        self, request: ResponseRequest, sent: Json, owner: str, idempotency_key: str | None
    ) -> Job:
        """As `submit`, for the chat job that a request for a response translates to. `sent` is its JSON."""
        threads = self._history_threads if request.refers_to_stored else self._threads
        admit = partial(self._admit_response, request, owner)
        storing = threads.submit(self._submit, admit, owner, idempotency_key, lambda: {"response": sent})
        return await with_database_timeout(asyncio.wrap_future(storing))

    def _submit(
        self, admit: Callable[[], NewJob], owner: str, idempotency_key: str | None, asked: Callable[[], Json]
    ) -> Job:
        """`asked` gives what must be equal for two submissions to be the same."""
        idempotency = None
        if idempotency_key:
            canonical = json.dumps(asked(), sort_keys=True)
            idempotency = Idempotency(idempotency_key, hashlib.sha256(canonical.encode()).hexdigest())
        try:
            new = replace(admit(), idempotency=idempotency)
        except InferqError:
            # A job that was accepted stays accepted, whatever has become of the quota, the disk or its model.
            if earlier := idempotency and self._database.read(transitions.submitted_earlier, owner, idempotency):
                return earlier
            raise
        (job,) = self._database.write_merged(Lock.INTAKE, transitions.submit, [new])
        self._dispatcher.wake()
        return job

    def _admit_response(self, request: ResponseRequest, owner: str) -> NewJob:
        chat, record = translate(self._database, owner, request)
        submission = Submission(
            kind=CHAT.name, request=chat, webhook_url=request.webhook_url, wait_for_model=request.background
        )
        with errors_in_own_terms():
            return replace(self._admit(submission, owner, None), response=record)

    def _admit(self, submission: Submission, owner: str, parsed: RequestBody | None) -> NewJob:
        self._webhooks.check(submission.webhook_url)
        kind = KINDS[submission.kind]
        name = kind.validate(parsed := parsed or kind.parse(submission.request))
        model = self._catalogs.choose_model(name, parsed.model)
        self._database.require_room()
        self._quota.take(owner, 1)
        width = transitions.width_for(kind.width(parsed), len(jsontext.dump(submission.request)))
        options = submission.model_dump(exclude={"kind", "request"})
        return NewJob(new_id("job_"), owner, name, model, submission.request, width=width, **options)

    def create_batch(self, new: NewBatch, idempotency_key: str | None) -> Batch:
        if earlier := self._database.read(batches.created_earlier, new, idempotency_key):
            return earlier
        self._webhooks.check(new.webhook_url)
        self._database.require_room()
        self._quota.take(new.owner, 0)
        return self._database.write(batches.create, new, idempotency_key, self._catalogs.read().offers())
