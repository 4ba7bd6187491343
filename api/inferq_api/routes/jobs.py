"""/v1/jobs, and the secret that signs their webhooks."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from inferq_api.access import Owner
from inferq_api.calls import with_full_urls
from inferq_api.gateway import IdempotencyKey, Submission, TheGateway
from inferq_api.http import JsonRoute, Paging, Reply, deleted_reply, event_stream, list_reply
from inferq_api.relay import DONE_ID, Cursor, follow
from inferq_shared import jsontext
from inferq_shared.errors import InferqError
from inferq_shared.jobs import Json, Status
from inferq_shared.requests import Kind
from inferq_shared.store import jobs

router = APIRouter(prefix="/v1", route_class=JsonRoute)


@router.post("/jobs", status_code=202)
async def submit_job(
    gateway: TheGateway, owner: Owner, submission: Submission, idempotency_key: IdempotencyKey = None
) -> Reply:
    job = await gateway.submit(submission, owner, idempotency_key)
    return Reply(job.to_json(), 202, {"Location": f"/v1/jobs/{job.id}"})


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
) -> Reply:
    found, more = gateway.database.read(
        jobs.page, page, owner=owner, status=status, kind=kind, model=model, batch_id=batch_id
    )
    return list_reply([with_full_urls(http, job).to_json() for job in found], more)


@router.get("/jobs/{job_id}")
async def get_job(
    gateway: TheGateway, owner: Owner, http: Request, job_id: str, wait: Annotated[float, Query(ge=0, le=3600)] = 0
) -> Reply:
    if wait:
        gateway.hub.require_room()
    job = await gateway.hub.wait_for_end(job_id, owner, wait)
    if job.status != "queued":
        return Reply(with_full_urls(http, job).to_json())
    return Reply(job.to_json(await run_in_threadpool(gateway.database.read, jobs.position, job)))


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
                    payload = with_full_urls(http, data).to_json() if name == "done" else data
                    yield {"event": name, "id": event_id, "data": jsontext.dump(payload).decode()}
        except InferqError as error:
            yield {"event": "error", "data": jsontext.dump({"error": error.to_json()}).decode()}

    return event_stream(relay())


@router.post("/jobs/{job_id}/cancel")
def cancel_job(gateway: TheGateway, owner: Owner, job_id: str) -> Reply:
    return Reply(gateway.cancel(job_id, owner).to_json())


@router.delete("/jobs/{job_id}")
def delete_job(gateway: TheGateway, owner: Owner, job_id: str) -> Reply:
    gateway.delete(job_id, owner)
    return deleted_reply("job", job_id)


@router.get("/webhooks/secret")
def webhook_secret(gateway: TheGateway, owner: Owner) -> Reply:
    return Reply({"secret": gateway.webhooks.secret(owner)})
