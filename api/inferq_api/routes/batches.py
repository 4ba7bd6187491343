"""/v1/batches"""

from fastapi import APIRouter
from pydantic import Field, field_validator

from inferq_api.gateway import TheGateway
from inferq_api.http import JsonRoute, Metadata, Paging, Reply, deleted_reply, list_reply
from inferq_shared.body import Body
from inferq_shared.jobs import Json
from inferq_shared.requests import ENDPOINT_KINDS
from inferq_shared.store import batches

router = APIRouter(prefix="/v1/batches", route_class=JsonRoute)

_TIMES = ("created", "in_progress", "finalizing", "completed", "failed", "cancelling", "cancelled")
_AS_STORED = (
    "id",
    "status",
    "endpoint",
    "completion_window",
    "input_file_id",
    "output_file_id",
    "error_file_id",
    "metadata",
)


class NewBatch(Body):
    input_file_id: str
    endpoint: str = Field(json_schema_extra={"enum": list(ENDPOINT_KINDS)})
    completion_window: str = Field("24h", pattern=r"^\w{1,16}$", description="Stored only: a batch never expires.")
    metadata: Metadata | None = None

    @field_validator("endpoint")
    @classmethod
    def _served(cls, endpoint: str) -> str:
        if endpoint not in ENDPOINT_KINDS:
            raise ValueError(f"expected one of {', '.join(ENDPOINT_KINDS)}")
        return endpoint


@router.post("")
def create_batch(gateway: TheGateway, new: NewBatch) -> Reply:
    batch = gateway.database.write(batches.create, **new.model_dump())
    gateway.batch_files.wake()
    return Reply(_to_json(batch))


@router.get("")
def list_batches(gateway: TheGateway, page: Paging) -> Reply:
    found, more = gateway.database.read(batches.page, page)
    return list_reply([_to_json(batch) for batch in found], more)


@router.get("/{batch_id}")
def get_batch(gateway: TheGateway, batch_id: str) -> Reply:
    return Reply(_to_json(gateway.database.read(batches.get, batch_id)))


@router.post("/{batch_id}/cancel")
def cancel_batch(gateway: TheGateway, batch_id: str) -> Reply:
    batch, job_ids = gateway.database.write(batches.cancel, batch_id)
    gateway.announce_ended(job_ids)
    gateway.batch_files.wake()
    return Reply(_to_json(batch))


@router.delete("/{batch_id}")
def delete_batch(gateway: TheGateway, batch_id: str) -> Reply:
    gateway.database.write(batches.remove, batch_id)
    return deleted_reply("batch", batch_id)


def _to_json(batch: batches.Batch) -> Json:
    row = batch._mapping
    return {
        "object": "batch",
        **{name: row[name] for name in _AS_STORED},
        **{f"{name}_at": row[f"{name}_at"] and int(row[f"{name}_at"]) for name in _TIMES},
        "expires_at": None,
        "expired_at": None,
        "errors": batch.errors and {"object": "list", "data": batch.errors},
        "request_counts": {"total": batch.total, "completed": batch.succeeded, "failed": batch.failed},
        "usage": {
            "input_tokens": batch.input_tokens,
            "input_tokens_details": {"cached_tokens": batch.cached_tokens},
            "output_tokens": batch.output_tokens,
            "output_tokens_details": {"reasoning_tokens": batch.reasoning_tokens},
            "total_tokens": batch.input_tokens + batch.output_tokens,
        },
    }
