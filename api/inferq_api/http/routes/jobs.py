"""/v1/jobs, and the secret that signs their webhooks."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import Field

from inferq_api.catalog import Catalog
from inferq_api.gateway import Gateway
from inferq_api.http.bodies import JsonRoute
from inferq_api.http.calls import for_caller
from inferq_api.http.dependencies import IdempotencyKey, IsAdmin, Owner, Paging, TheGateway
from inferq_api.http.replies import Reply, deleted_reply, event_stream, list_reply, streamed_list_reply
from inferq_api.streams.relay import DONE_ID, Cursor, follow
from inferq_api.submission import Submission
from inferq_api.views.jobs import for_sending
from inferq_shared import jsontext
from inferq_shared.errors import InferqError
from inferq_shared.protocol.body import Body
from inferq_shared.protocol.jobs import DEFAULT_PRIORITY, Job, Json, Kind, Status
from inferq_shared.protocol.kinds import KINDS
from inferq_shared.store import jobs, queues

router = APIRouter(prefix="/v1", route_class=JsonRoute)


@router.post("/jobs", status_code=202)
async def submit_job(
    gateway: TheGateway, owner: Owner, http: Request, submission: Submission, idempotency_key: IdempotencyKey = None
) -> Reply:
    job = await gateway.submitter.submit(submission, owner, idempotency_key)
    # An idempotency key may give a job that has ended.
    shown = _to_json(http, gateway.catalogs.recent(), job)
    reply = partial(Reply, shown, 202, {"Location": f"/v1/jobs/{job.id}"})
    return await run_in_threadpool(reply) if job.result else reply()


@router.get("/jobs")
def list_jobs(
    gateway: TheGateway,
    owner: Owner,
    http: Request,
    page: Paging,
    status: Status | None = None,
    kind: Kind | None = None,
    model: str | None = None,
    batch_id: str | None = None,
    brief: Annotated[bool, Query(description="Give each job's `preview` in place of its result.")] = False,
) -> Response:
    found, more = gateway.database.read(
        jobs.page, page, brief, owner=owner, status=status, kind=kind, model=model, batch_id=batch_id
    )
    catalog = gateway.catalogs.recent()
    if brief:
        return list_reply([gateway.previews.brief(job, _to_json(http, catalog, job)) for job in found], more)
    items = (_to_json(http, catalog, job) for job in jobs.with_results(gateway.database, found))
    if any(map(jobs.lacks_result, found)):
        return streamed_list_reply(items, found[0].id, found[-1].id, more)
    return list_reply(list(items), more)


class OfModel(Body):
    model: str = Field(min_length=1, pattern="^[^\\x00]*$")


class Move(OfModel):
    to: str


@router.post("/jobs/cancel")
def cancel_waiting(gateway: TheGateway, owner: Owner, admin: IsAdmin, which: OfModel) -> Reply:
    """Cancel a model's jobs and batch lines that no worker holds. An admin key cancels every key's."""
    return Reply({"cancelled": gateway.canceller.cancel_waiting(which.model, None if admin else owner)})


@router.post("/jobs/move")
def move_waiting(gateway: TheGateway, owner: Owner, admin: IsAdmin, move: Move) -> Reply:
    """Give another model those jobs, as far as it takes their kinds."""
    catalog, whose = gateway.catalogs.read(), None if admin else owner
    if (target := catalog.resolve(move.to)) == move.model:
        raise InferqError("to: name another model", param="to")
    moved = gateway.canceller.move_waiting(move.model, whose, target, catalog.offers()[target])
    left = gateway.database.read(queues.held_back_ids, move.model, whose, KINDS, 1)
    return Reply({"moved": moved, "has_more": bool(left)})


@router.get("/jobs/{job_id}")
async def get_job(
    gateway: TheGateway, owner: Owner, http: Request, job_id: str, wait: Annotated[float, Query(ge=0, le=3600)] = 0
) -> Reply:
    if wait:
        gateway.hub.require_room()
    job = await gateway.hub.wait_for_end(job_id, owner, wait)
    position = await run_in_threadpool(gateway.database.read, queues.position, job) if job.status == "queued" else None
    return await run_in_threadpool(Reply, _to_json(http, gateway.catalogs.recent(), job, position))


@router.get("/jobs/{job_id}/request")
def get_request(gateway: TheGateway, owner: Owner, job_id: str) -> Reply:
    """The OpenAI body, as it was submitted."""
    return Reply(_stored_request(gateway, gateway.database.read(jobs.get, job_id, owner)))


@router.get("/jobs/{job_id}/events")
async def job_events(
    gateway: TheGateway, owner: Owner, http: Request, job_id: str, last_event_id: Annotated[str | None, Header()] = None
) -> Response:
    await gateway.hub.read_job(job_id, owner)
    gateway.hub.require_room()
    if last_event_id == DONE_ID:
        # This is how EventSource is told to stop reconnecting.
        return Response(status_code=204)
    cursor = Cursor.parse(last_event_id) if last_event_id else Cursor()

    async def relay() -> AsyncIterator[Json]:
        try:
            async with aclosing(follow(gateway.hub, job_id, cursor)) as events:
                async for name, event_id, data in events:
                    if name == "done":
                        text = await run_in_threadpool(jsontext.dump, for_caller(http, data).to_json())
                    else:
                        text = jsontext.dump(data)
                    yield {"event": name, "id": event_id, "data": text.decode()}
        except InferqError as error:
            yield {"event": "error", "data": jsontext.dump({"error": error.to_json()}).decode()}

    return event_stream(relay())


@router.post("/jobs/{job_id}/cancel")
def cancel_job(gateway: TheGateway, owner: Owner, job_id: str) -> Reply:
    return Reply(for_sending(gateway.canceller.cancel_job(job_id, owner)).to_json())


@router.post("/jobs/{job_id}/retry", status_code=202)
async def retry_job(
    gateway: TheGateway, owner: Owner, http: Request, job_id: str, idempotency_key: IdempotencyKey = None
) -> Reply:
    """Submit an ended job's request again, as a new job."""
    job = await gateway.hub.read_job(job_id, owner)
    if not job.ended:
        raise InferqError("This job has not ended. Cancel it first.", "conflict")
    submission = Submission(
        kind=job.kind,
        request=await run_in_threadpool(_stored_request, gateway, job),
        priority=DEFAULT_PRIORITY if job.batch_id else job.priority,
        timeout_s=job.timeout_s,
        metadata=job.metadata,
        webhook_url=job.webhook_url,
    )
    return await submit_job(gateway, owner, http, submission, idempotency_key)


@router.delete("/jobs/{job_id}")
def delete_job(gateway: TheGateway, owner: Owner, job_id: str) -> Reply:
    gateway.canceller.delete_job(job_id, owner)
    return deleted_reply("job", job_id)


@router.get("/webhooks/secret")
def webhook_secret(gateway: TheGateway, owner: Owner) -> Reply:
    return Reply({"secret": gateway.webhooks.secret(owner)})


def _to_json(http: Request, catalog: Catalog, job: Job, position: int | None = None) -> Json:
    return for_caller(http, job).to_json(position, catalog.why_waiting(job.model) if job.status == "queued" else None)


def _stored_request(gateway: Gateway, job: Job) -> Json:
    if (request := gateway.database.read(jobs.request, job.id)) is None:
        raise InferqError("This batch line was refused, so its request was not kept.", "not_found")
    return request
