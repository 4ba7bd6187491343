"""Puts the gateway together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware

from inferq_api.gateway import Gateway
from inferq_api.http.access import Access
from inferq_api.http.guard import Guard
from inferq_api.http.replies import ERROR_HANDLERS
from inferq_api.http.routes import (
    batches,
    completions,
    dashboard,
    embeddings,
    files,
    images,
    jobs,
    metrics,
    responses,
    status,
    summary,
)
from inferq_shared.process import freeze_gc
from inferq_shared.settings import Settings, require_safe_address
from inferq_shared.store import keys


def create_app(settings: Settings) -> FastAPI:
    gateway = Gateway(settings)
    require_safe_address(settings, has_stored_keys=bool(gateway.database.read(keys.every)))

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with gateway.running():
            freeze_gc()
            yield

    # The two documentation pages would load scripts from a CDN; /openapi.json stays.
    app = FastAPI(
        title="inferq",
        version=version("inferq"),
        lifespan=lifespan,
        exception_handlers=ERROR_HANDLERS,
        docs_url=None,
        redoc_url=None,
    )
    app.state.gateway = gateway
    app.add_middleware(Guard, access=Access(gateway.database, settings.api_key), cors_origins=settings.cors_origins)
    if settings.cors_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=settings.cors_origins, allow_methods=["*"], allow_headers=["*"]
        )
    work = (jobs, completions, responses, embeddings, images, files, batches)
    for routes in (*work, status, summary, metrics, dashboard):
        app.include_router(routes.router)
    return app
