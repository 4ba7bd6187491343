"""A call to an OpenAI route: a job that the caller waits for, and that ends if the caller leaves."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from starlette.background import BackgroundTask

from inferq_api.gateway import Gateway
from inferq_api.http.replies import Reply, error_response
from inferq_api.streams.hub import Hub
from inferq_api.submission import Submission
from inferq_shared.errors import InferqError
from inferq_shared.protocol.body import RequestBody
from inferq_shared.protocol.jobs import Job, Kind
from inferq_shared.protocol.kinds import KINDS

_CALLER_LEFT = 499


async def call(
    gateway: Gateway,
    http: Request,
    kind: Kind,
    body: RequestBody,
    idempotency_key: str | None,
    respond: Callable[[Job], Coroutine[Any, Any, Response]],
) -> Response:
    gateway.hub.require_room()
    job = await gateway.submitter.submit(
        Submission(kind=kind, request=await http.json()), http.scope["inferq.owner"], idempotency_key, body
    )

    async def abandon() -> None:
        # A caller who sent an idempotency key can come back for the answer.
        if not idempotency_key and not (await gateway.hub.read_job(job.id)).ended:
            await run_in_threadpool(gateway.canceller.cancel_job, job.id, job.owner)

    responding = asyncio.create_task(respond(job))
    # The body has been read, so the next message is the disconnect.
    hang_up = asyncio.ensure_future(http.receive())
    try:
        await asyncio.wait([responding, hang_up], return_when=asyncio.FIRST_COMPLETED)
        response = responding.result() if responding.done() else Response(status_code=_CALLER_LEFT)
    finally:
        responding.cancel()
        hang_up.cancel()
    if not isinstance(response, Reply):
        response.background = BackgroundTask(abandon)
    response.headers["x-request-id"] = job.id
    return response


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
