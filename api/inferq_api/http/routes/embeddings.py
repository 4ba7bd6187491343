"""OpenAI's embeddings, and reranking as Cohere, Jina and vLLM have it."""

from functools import partial

from fastapi import APIRouter, Request, Response

from inferq_api.http.bodies import JsonRoute
from inferq_api.http.calls import call, collect
from inferq_api.http.dependencies import IdempotencyKey, TheGateway
from inferq_shared.protocol.embedding.requests import EmbeddingRequest, RerankRequest
from inferq_shared.protocol.kinds import EMBEDDING, RERANK

router = APIRouter(route_class=JsonRoute)


@router.post(EMBEDDING.endpoint)
async def embed(
    gateway: TheGateway, http: Request, body: EmbeddingRequest, idempotency_key: IdempotencyKey = None
) -> Response:
    return await call(gateway, http, EMBEDDING.name, body, idempotency_key, partial(collect, gateway.hub))


@router.post(RERANK.endpoint)
# Where Cohere's current clients ask.
@router.post("/v2/rerank", name="rerank_v2")
async def rerank(
    gateway: TheGateway, http: Request, body: RerankRequest, idempotency_key: IdempotencyKey = None
) -> Response:
    return await call(gateway, http, RERANK.name, body, idempotency_key, partial(collect, gateway.hub))
