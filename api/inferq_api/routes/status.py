"""Models, workers and health."""

from fastapi import APIRouter
from redis import RedisError

from inferq_api.catalog import Catalog
from inferq_api.gateway import TheGateway
from inferq_api.http import Reply, list_reply
from inferq_shared.errors import InferqError
from inferq_shared.jobs import Json

router = APIRouter()


@router.get("/health")
async def health() -> Reply:
    return Reply({"status": "ok"})


@router.get("/ready")
def ready(gateway: TheGateway) -> Reply:
    try:
        gateway.redis.ping()
    except RedisError:
        raise InferqError("Redis cannot be reached.", "unavailable") from None
    catalog = gateway.catalog()
    if not catalog.names or any(catalog.state(name) != "ready" for name in catalog.names):
        # This route needs no key, so it names no model.
        raise InferqError("Not every model is ready. /v1/models shows their states.", "unavailable")
    return Reply({"status": "ready"})


@router.get("/v1/models")
def list_models(gateway: TheGateway) -> Reply:
    catalog = gateway.catalog()
    return list_reply([_model(catalog, name) for name in catalog.names])


@router.get("/v1/models/{name:path}")
def get_model(gateway: TheGateway, name: str) -> Reply:
    catalog = gateway.catalog()
    return Reply(_model(catalog, catalog.resolve(name)))


@router.get("/v1/workers")
def list_workers(gateway: TheGateway) -> Reply:
    workers = gateway.catalog().workers
    return list_reply(
        [{"id": w.id, "object": "worker", "model": w.model, "state": w.state, **w.details} for w in workers]
    )


def _model(catalog: Catalog, name: str) -> Json:
    error = catalog.load_error(name)
    return {
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "inferq",
        "state": catalog.state(name),
        "kinds": catalog.kinds(name),
        "error": error and error.to_json(),
    }
