"""OpenAI's Responses API. A response is a chat job."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from inferq_api.gateway import Gateway
from inferq_api.http.bodies import JsonRequest, JsonRoute
from inferq_api.http.calls import Pending, await_acceptance, refusal
from inferq_api.http.dependencies import IdempotencyKey, Owner, Paging, TheGateway
from inferq_api.http.replies import Reply, deleted_reply, event_stream, list_reply
from inferq_api.streams.responses import ResponseStream
from inferq_api.views.responses import input_page, read_response
from inferq_shared import jsontext
from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Job, Json
from inferq_shared.protocol.kinds import RESPONSES_ENDPOINT
from inferq_shared.protocol.responses.chat import in_own_terms
from inferq_shared.protocol.responses.request import ResponseRequest
from inferq_shared.store import responses
from inferq_shared.store.paging import Page

router = APIRouter(prefix=RESPONSES_ENDPOINT, route_class=JsonRoute)


@router.post("")
async def create_response(
    gateway: TheGateway, owner: Owner, http: Request, body: ResponseRequest, idempotency_key: IdempotencyKey = None
) -> Response:
    assert isinstance(http, JsonRequest)
    if body.stream or not body.background:
        gateway.hub.require_room()
    job = await gateway.submitter.submit_response(body, http.sent, owner, idempotency_key)
    if not body.background:
        respond = partial(_stream if body.stream else _collect, gateway)
        return Pending(gateway, job, respond, can_come_back=bool(idempotency_key), keep=body.store)
    if body.stream:
        response: Response = _event_stream(_groups(gateway, job))
    else:
        response = await run_in_threadpool(_reply, gateway, job)
    response.headers["x-request-id"] = job.id
    return response


@router.get("/{response_id}")
def get_response(
    gateway: TheGateway,
    owner: Owner,
    response_id: str,
    stream: bool = False,
    starting_after: Annotated[int | None, Query(ge=-1, lt=2**53)] = None,
) -> Response:
    job = gateway.database.read(responses.get_job, response_id, owner)
    if not stream:
        return _reply(gateway, job)
    gateway.hub.require_room()
    return _event_stream(_groups(gateway, job, starting_after))


@router.post("/{response_id}/cancel")
def cancel_response(gateway: TheGateway, owner: Owner, response_id: str) -> Reply:
    job = gateway.database.read(responses.get_job, response_id, owner)
    return _reply(gateway, gateway.canceller.cancel_job(job.id, owner))


@router.delete("/{response_id}")
def delete_response(gateway: TheGateway, owner: Owner, response_id: str) -> Reply:
    gateway.canceller.delete_job(gateway.database.read(responses.get_job, response_id, owner).id, owner)
    return deleted_reply("response", response_id)


@router.get("/{response_id}/input_items")
def list_input_items(
    gateway: TheGateway, owner: Owner, response_id: str, page: Paging, order: Literal["asc", "desc"] = "desc"
) -> Reply:
    """The conversation that the model was given, with the items of previous responses."""
    job = gateway.database.read(responses.get_job, response_id, owner)
    return list_reply(*gateway.database.read(input_page, job, Page(page.limit, page.after, order == "asc")))


def _reply(gateway: Gateway, job: Job) -> Reply:
    return Reply(gateway.database.read(read_response, job))


async def _collect(gateway: Gateway, _: Request, job: Job) -> Response:
    job = await gateway.hub.wait_for_end(job.id, job.owner)
    return refusal(in_own_terms(job.failure())) if job.error else await run_in_threadpool(_reply, gateway, job)


async def _stream(gateway: Gateway, _: Request, job: Job) -> Response:
    first, groups = await await_acceptance(source := _groups(gateway, job))
    if first and (errors := [event["error"] for event in first if event["type"] == "error"]):
        await source.aclose()
        return refusal(InferqError.from_json(errors[0]))
    return _event_stream(groups)


def _groups(gateway: Gateway, job: Job, starting_after: int | None = None) -> AsyncGenerator[list[Json], None]:
    return ResponseStream(gateway.hub, gateway.database, job, starting_after).groups()


def _event_stream(groups: AsyncGenerator[list[Json], None]) -> Response:
    async def events() -> AsyncIterator[Json]:
        async with aclosing(groups):
            async for group in groups:
                for event in group:
                    yield {"event": event["type"], "data": jsontext.dump(event).decode()}

    return event_stream(events())
