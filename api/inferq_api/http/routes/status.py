"""Models, workers and health."""

import asyncio
import time

from fastapi import APIRouter
from redis import RedisError

from inferq_api.catalog import Catalog
from inferq_api.gateway import Gateway
from inferq_api.http.dependencies import TheGateway
from inferq_api.http.replies import Reply, list_reply
from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Json
from inferq_shared.store import supervisors

router = APIRouter()

_COMMAND_TIMEOUT_S = 10
_COMMAND_POLL_S = 0.05


@router.get("/health")
async def health() -> Reply:
    return Reply({"status": "ok"})


@router.get("/ready")
def ready(gateway: TheGateway) -> Reply:
    try:
        gateway.redis.ping()
    except RedisError:
        raise InferqError("Redis cannot be reached.", "unavailable") from None
    gateway.database.require_room()
    if not gateway.catalogs.read().ready:
        # This route needs no key, so it names no model.
        raise InferqError("Not every resident model is ready. /v1/models shows their states.", "unavailable")
    return Reply({"status": "ready"})


@router.get("/v1/models")
def list_models(gateway: TheGateway) -> Reply:
    catalog = gateway.catalogs.read()
    return list_reply([_model(catalog, name) for name in catalog.names])


@router.get("/v1/models/{name:path}")
def get_model(gateway: TheGateway, name: str) -> Reply:
    catalog = gateway.catalogs.read()
    return Reply(_model(catalog, catalog.resolve(name)))


@router.post("/v1/models/{name:path}/load")
async def load_model(gateway: TheGateway, name: str) -> Reply:
    """Start loading the model, or try a failed one again. Its `state` shows how that goes."""
    return await _command(gateway, name, load=True)


@router.post("/v1/models/{name:path}/unload")
async def unload_model(gateway: TheGateway, name: str) -> Reply:
    """End the model's workers once it has no unfinished job. Its next job loads it again."""
    return await _command(gateway, name, load=False)


@router.get("/v1/workers")
def list_workers(gateway: TheGateway) -> Reply:
    workers = gateway.catalogs.read().workers
    return list_reply(
        [{"id": w.id, "object": "worker", "model": w.model, "state": w.state, **w.details} for w in workers]
    )


async def _command(gateway: Gateway, name: str, load: bool) -> Reply:
    """Answer once the supervisors have the command, so that a job sent next does not meet the state from before it."""
    catalog = await asyncio.to_thread(gateway.catalogs.read)
    name = catalog.resolve(name)
    if not catalog.supervisors(name):
        raise InferqError(f"No machine is serving {name}. Start `inferq worker` for it.", "unavailable")
    issued_at = await asyncio.to_thread(gateway.database.write, supervisors.issue_command, name, load)
    deadline = time.monotonic() + _COMMAND_TIMEOUT_S
    while time.monotonic() < deadline and any(s.applied_command_at < issued_at for s in catalog.supervisors(name)):
        await asyncio.sleep(_COMMAND_POLL_S)
        catalog = await asyncio.to_thread(gateway.catalogs.read)
    return Reply(_model(catalog, name))


def _model(catalog: Catalog, name: str) -> Json:
    error = catalog.load_error(name)
    return {
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "inferq",
        "aliases": catalog.aliases(name),
        "state": catalog.state(name),
        "resident": catalog.resident(name),
        "kinds": catalog.kinds(name),
        "path": catalog.path(name),
        "error": error and error.to_json(),
    }
