"""A call to an OpenAI route: a job that the caller waits for, and that ends if the caller leaves."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from inferq_api.gateway import Gateway
from inferq_api.http.bodies import JsonRequest
from inferq_api.http.replies import Reply, error_response
from inferq_api.streams.hub import Hub
from inferq_api.submission import Submission
from inferq_shared.errors import InferqError
from inferq_shared.protocol.body import RequestBody
from inferq_shared.protocol.jobs import Job, Kind
from inferq_shared.protocol.kinds import KINDS
from inferq_shared.store import jobs, transitions

Respond = Callable[[Request, Job], Coroutine[Any, Any, Response]]


async def call(
    gateway: Gateway, http: Request, kind: Kind, body: RequestBody, idempotency_key: str | None, respond: Respond
) -> Response:
    """`respond` must not refer to the body, whose memory is wanted back while the job runs."""
    assert isinstance(http, JsonRequest)
    gateway.hub.require_room()
    submission = Submission(kind=kind, request=http.sent, wait_for_model=False)
    job = await gateway.submitter.submit(submission, http.scope["inferq.owner"], idempotency_key, body)
    return _Pending(gateway, job, respond, can_come_back=bool(idempotency_key))


class _Pending(Response):
    def __init__(self, gateway: Gateway, job: Job, respond: Respond, can_come_back: bool) -> None:
        super().__init__()
        self._gateway = gateway
        self._job = job
        self._respond = respond
        self._can_come_back = can_come_back

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        responding = asyncio.create_task(self._respond(Request(scope), self._job))
        # The body has been read, so the next message is the disconnect.
        hang_up = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([responding, hang_up], return_when=asyncio.FIRST_COMPLETED)
            response = responding.result() if responding.done() else None
        finally:
            responding.cancel()
            hang_up.cancel()
        if response:
            response.headers["x-request-id"] = self._job.id
            await response(scope, receive, send)
        if not isinstance(response, Reply):
            with suppress(InferqError):
                await run_in_threadpool(self._abandon)

    def _abandon(self) -> None:
        database, job = self._gateway.database, self._job
        if not database.read(jobs.unfinished_among, [job.id]):
            return
        if self._can_come_back:
            database.write(transitions.let_wait, job.id)
        else:
            self._gateway.canceller.cancel_job(job.id, job.owner)


async def collect(hub: Hub, http: Request, job: Job) -> Response:
    job = with_full_urls(http, await hub.wait_for_end(job.id, job.owner))
    return Reply(job.result) if job.result else refusal(job.failure())


def with_full_urls(http: Request, job: Job) -> Job:
    if not job.result:
        return job
    return replace(job, result=KINDS[job.kind].with_base_url(job.result, str(http.base_url).rstrip("/")))


def refusal(error: InferqError) -> Response:
    # The openai client would otherwise submit the job again after a 409 or a 5xx.
    return error_response(error, {"x-should-retry": "false"})
