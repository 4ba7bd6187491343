"""OpenAI's image generation, and the images that a job has stored."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Path, Request, Response

from inferq_api.http.bodies import JsonRoute
from inferq_api.http.calls import call, collect
from inferq_api.http.dependencies import IdempotencyKey, Owner, TheGateway
from inferq_shared.protocol.image.request import ImageRequest
from inferq_shared.protocol.kinds import IMAGE
from inferq_shared.store import jobs, outputs

router = APIRouter(route_class=JsonRoute)


@router.post(IMAGE.endpoint)
async def generate_images(
    gateway: TheGateway, http: Request, body: ImageRequest, idempotency_key: IdempotencyKey = None
) -> Response:
    return await call(gateway, http, IMAGE.name, body, idempotency_key, partial(collect, gateway.hub))


@router.get("/v1/jobs/{job_id}/images/{index}.png")
def get_image(gateway: TheGateway, owner: Owner, job_id: str, index: Annotated[int, Path(ge=0, le=1000)]) -> Response:
    gateway.database.read(jobs.get, job_id, owner)
    return Response(gateway.database.read(outputs.image, job_id, index), media_type="image/png")
