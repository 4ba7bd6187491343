"""Puts the gateway together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI

from inferq_api.gateway import Gateway
from inferq_api.guard import Guard
from inferq_api.http import ERROR_HANDLERS
from inferq_api.routes import batches, completions, files, images, jobs, status
from inferq_shared.settings import Settings, require_safe_address


def create_app(settings: Settings) -> FastAPI:
    require_safe_address(settings)
    gateway = Gateway(settings)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with gateway.running():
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
    app.add_middleware(Guard, api_key=settings.api_key)
    for routes in (jobs, completions, images, files, batches, status):
        app.include_router(routes.router)
    return app
