"""/v1/batches"""

import asyncio

from fastapi import APIRouter
from fastapi.responses import StreamingResponse
from pydantic import Field, field_validator

from inferq_api.gateway import Gateway
from inferq_api.http.bodies import JsonRoute
from inferq_api.http.dependencies import IdempotencyKey, Owner, Paging, TheGateway
from inferq_api.http.expiry import ExpiresAfter
from inferq_api.http.replies import Reply, deleted_reply, list_reply
from inferq_api.views.batches import batch_to_json, result_lines, why_waiting
from inferq_shared.protocol.body import Body
from inferq_shared.protocol.jobs import Json
from inferq_shared.protocol.kinds import ENDPOINTS, endpoint_named
from inferq_shared.protocol.options import Metadata, WebhookUrl
from inferq_shared.store import batches

router = APIRouter(prefix="/v1/batches", route_class=JsonRoute)


_DELETION_POLL_S = 0.05


class BatchRequest(Body):
    input_file_id: str = Field(pattern=r"^[\w-]{1,100}$")
    endpoint: str = Field(json_schema_extra={"enum": list(ENDPOINTS)})
    completion_window: str = Field("24h", pattern=r"^\w{1,16}$", description="Stored only: a batch never expires.")
    metadata: Metadata | None = None
    webhook_url: WebhookUrl | None = None
    output_expires_after: ExpiresAfter | None = None

    @field_validator("endpoint")
    @classmethod
    def _served(cls, url: str) -> str:
        if not (endpoint := endpoint_named(url)):
            raise ValueError(f"expected one of {', '.join(ENDPOINTS)}")
        return endpoint


@router.post("")
def create_batch(gateway: TheGateway, owner: Owner, new: BatchRequest, idempotency_key: IdempotencyKey = None) -> Reply:
    fields = new.model_dump(exclude={"output_expires_after"})
    fields["output_lifetime_s"] = new.output_expires_after and new.output_expires_after.seconds
    batch = gateway.submitter.create_batch(batches.NewBatch(owner, **fields), idempotency_key)
    gateway.bulk_work.wake()
    return Reply(batch_to_json(batch))


@router.get("")
def list_batches(gateway: TheGateway, owner: Owner, page: Paging) -> Reply:
    found, more = gateway.database.read(batches.page, page, owner)
    return list_reply([_to_json(gateway, batch) for batch in found], more)


@router.get("/{batch_id}")
def get_batch(gateway: TheGateway, owner: Owner, batch_id: str) -> Reply:
    return Reply(_to_json(gateway, gateway.database.read(batches.get, batch_id, owner)))


@router.get("/{batch_id}/results")
def batch_results(gateway: TheGateway, owner: Owner, batch_id: str) -> StreamingResponse:
    """The lines that have ended so far, in input order."""
    batch = gateway.database.read(batches.get, batch_id, owner)
    lines = result_lines(gateway.database, batch, ["succeeded", "failed", "cancelled"])
    return StreamingResponse(lines, media_type="application/jsonl")


@router.post("/{batch_id}/cancel")
def cancel_batch(gateway: TheGateway, owner: Owner, batch_id: str) -> Reply:
    batch = gateway.canceller.cancel_batch(batch_id, owner)
    gateway.bulk_work.wake()
    return Reply(batch_to_json(batch))


@router.delete("/{batch_id}")
async def delete_batch(gateway: TheGateway, owner: Owner, batch_id: str) -> Reply:
    await asyncio.to_thread(gateway.database.write, batches.mark_deleted, batch_id, owner)
    gateway.bulk_work.wake()
    while await asyncio.to_thread(gateway.database.read, batches.exists, batch_id):
        await asyncio.sleep(_DELETION_POLL_S)
    return deleted_reply("batch", batch_id)


def _to_json(gateway: Gateway, batch: batches.Batch) -> Json:
    return batch_to_json(batch, gateway.database.read(why_waiting, batch, gateway.catalogs.recent()))
