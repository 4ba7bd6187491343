"""/v1/files"""

from typing import Annotated, Literal, Self

from fastapi import APIRouter, Form, Query, UploadFile
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field, model_validator

from inferq_api.http.bodies import UploadRoute
from inferq_api.http.dependencies import Owner, TheGateway
from inferq_api.http.expiry import Anchor, LifetimeSeconds
from inferq_api.http.replies import Reply, deleted_reply, list_reply
from inferq_shared.errors import InferqError
from inferq_shared.ids import new_id
from inferq_shared.limits import MAX_FILE_BYTES, too_large
from inferq_shared.protocol.jobs import Json
from inferq_shared.store import files
from inferq_shared.store.paging import Page

router = APIRouter(prefix="/v1/files", route_class=UploadRoute)


class Upload(BaseModel):
    model_config = ConfigDict(extra="forbid")

    file: UploadFile
    purpose: Literal["batch"]
    # The openai package's spelling of an object in a form.
    anchor: Anchor | None = Field(None, alias="expires_after[anchor]")
    lifetime_s: LifetimeSeconds | None = Field(None, alias="expires_after[seconds]")

    @model_validator(mode="after")
    def _anchor_has_seconds(self) -> Self:
        if self.anchor and not self.lifetime_s:
            raise ValueError("expires_after[seconds] is required")
        return self


@router.post("")
def upload_file(
    gateway: TheGateway, owner: Owner, upload: Annotated[Upload, Form(media_type="multipart/form-data")]
) -> Reply:
    if (upload.file.size or 0) > MAX_FILE_BYTES:
        raise too_large("file", MAX_FILE_BYTES)
    content = iter(lambda: upload.file.file.read(files.CHUNK_BYTES), b"")
    file_id, name = new_id("file-"), upload.file.filename or "upload"
    try:
        files.write(gateway.database, file_id, owner, name, upload.purpose, content, upload.lifetime_s)
    except InferqError:
        # To erase the part that was stored.
        gateway.bulk_work.wake()
        raise
    return Reply(_to_json(gateway.database.write(files.publish, file_id)))


@router.get("")
def list_files(
    gateway: TheGateway,
    owner: Owner,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    after: str | None = None,
    order: Literal["asc", "desc"] = "desc",
    purpose: str | None = None,
) -> Reply:
    found, more = gateway.database.read(files.page, Page(limit, after, order == "asc"), owner, purpose)
    return list_reply([_to_json(file) for file in found], more)


@router.get("/{file_id}")
def get_file(gateway: TheGateway, owner: Owner, file_id: str) -> Reply:
    return Reply(_to_json(gateway.database.read(files.get, file_id, owner)))


@router.get("/{file_id}/content")
def file_content(gateway: TheGateway, owner: Owner, file_id: str) -> StreamingResponse:
    size = gateway.database.read(files.get, file_id, owner).bytes
    headers = {"Content-Length": str(size), "X-Content-Type-Options": "nosniff"}
    return StreamingResponse(files.read(gateway.database, file_id), 200, headers, "application/octet-stream")


@router.delete("/{file_id}")
def delete_file(gateway: TheGateway, owner: Owner, file_id: str) -> Reply:
    gateway.database.read(files.get, file_id, owner)
    gateway.database.write(files.set_state, file_id, "deleted")
    gateway.bulk_work.wake()
    return deleted_reply("file", file_id)


def _to_json(file: files.File) -> Json:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.bytes,
        "created_at": int(file.created_at),
        "expires_at": file.expires_at and int(file.expires_at),
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
    }
