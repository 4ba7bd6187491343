"""A call to an OpenAI route: a job that the caller waits for, and that ends if the caller leaves."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from starlette.background import BackgroundTask

from inferq_api.gateway import Gateway, Submission
from inferq_api.http import Reply, error_response
from inferq_api.hub import Hub
from inferq_shared.errors import InferqError
from inferq_shared.jobs import Job
from inferq_shared.requests import Kind
from inferq_shared.requests import Request as ParsedRequest

_CALLER_LEFT = 499


async def call(
    gateway: Gateway,
    http: Request,
    kind: Kind,
    body: ParsedRequest,
    idempotency_key: str | None,
    respond: Callable[[Job], Coroutine[Any, Any, Response]],
) -> Response:
    gateway.hub.require_room()
    job = await gateway.submit(
        Submission(kind=kind, request=await http.json()), http.scope["inferq.owner"], idempotency_key, body
    )

    async def abandon() -> None:
        # A caller who sent an idempotency key can come back for the answer.
        if not idempotency_key and not (await gateway.hub.read_job(job.id)).ended:
            await run_in_threadpool(gateway.cancel, job.id, job.owner)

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
    """A worker stores an image's path. Only the gateway knows the address that the caller reached it by."""
    if job.kind != "image" or not job.result:
        return job
    base = str(http.base_url).rstrip("/")
    data = [{**image, "url": base + image["url"]} if "url" in image else image for image in job.result["data"]]
    return replace(job, result={**job.result, "data": data})


def refusal(error: InferqError) -> Response:
    # The openai client would otherwise submit the job again after a 409 or a 5xx.
    return error_response(error, {"x-should-retry": "false"})
