"""A call to an OpenAI route: a job that the caller waits for, and that ends if the caller leaves."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any, TypeVar

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from inferq_api.gateway import Gateway
from inferq_api.http.bodies import JsonRequest
from inferq_api.http.replies import Reply, error_response
from inferq_api.streams.hub import Hub
from inferq_api.submission import Submission
from inferq_api.views.jobs import for_sending
from inferq_shared.errors import InferqError
from inferq_shared.protocol.body import RequestBody
from inferq_shared.protocol.jobs import Job, Kind
from inferq_shared.protocol.kinds import KINDS
from inferq_shared.store import jobs, transitions

Respond = Callable[[Request, Job], Coroutine[Any, Any, Response]]
T = TypeVar("T")

# Only a worker can tell that a prompt is too long, so a stream's status line waits for one to look. It cannot
# wait for ever: proxies give up on a silent response, nginx after 60 s.
_ACCEPTANCE_WAIT_S = 20


async def call(
    gateway: Gateway, http: Request, kind: Kind, body: RequestBody, idempotency_key: str | None, respond: Respond
) -> Response:
    """`respond` must not refer to the body, whose memory is wanted back while the job runs."""
    assert isinstance(http, JsonRequest)
    gateway.hub.require_room()
    submission = Submission(kind=kind, request=http.sent, wait_for_model=False)
    job = await gateway.submitter.submit(submission, http.scope["inferq.owner"], idempotency_key, body)
    return Pending(gateway, job, respond, can_come_back=bool(idempotency_key))


class Pending(Response):
    def __init__(self, gateway: Gateway, job: Job, respond: Respond, can_come_back: bool, keep: bool = True) -> None:
        """Without `keep`, the job is deleted once its caller has the answer, or has left for good."""
        super().__init__()
        self._gateway = gateway
        self._job = job
        self._respond = respond
        self._can_come_back = can_come_back
        self._keep = keep or can_come_back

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
        with suppress(InferqError):
            if not self._keep:
                await run_in_threadpool(self._gateway.canceller.delete_job, self._job.id, self._job.owner)
            elif not isinstance(response, Reply):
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
    job = for_caller(http, await hub.wait_for_end(job.id, job.owner))
    return await run_in_threadpool(Reply, job.result) if job.result else refusal(job.failure())


async def await_acceptance(stream: AsyncGenerator[T, None]) -> tuple[T | None, AsyncGenerator[T, None]]:
    """For a stream whose first item comes when a worker has accepted the prompt.

    Returns that item if it comes in time, and the whole stream. An error that comes in its place is raised.
    """
    first = asyncio.ensure_future(anext(stream))
    try:
        await asyncio.wait([first], timeout=_ACCEPTANCE_WAIT_S)
    except asyncio.CancelledError:
        first.cancel()
        raise

    async def whole() -> AsyncGenerator[T, None]:
        async with aclosing(stream):
            yield await first
            async for item in stream:
                yield item

    return first.result() if first.done() else None, whole()


def for_caller(http: Request, job: Job) -> Job:
    """As `for_sending`, and with full URLs."""
    if not job.result:
        return job
    base_url = str(http.base_url).rstrip("/")
    return for_sending(replace(job, result=KINDS[job.kind].with_base_url(job.result, base_url)))


def refusal(error: InferqError) -> Response:
    # The openai client would otherwise submit the job again after a 409 or a 5xx.
    return error_response(error, {"x-should-retry": "false"})
