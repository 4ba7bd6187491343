"""What routes ask FastAPI for."""

from typing import Annotated, Any

from fastapi import Depends, Header, Query, Request

from inferq_api.gateway import Gateway
from inferq_shared.store.paging import Page


async def _gateway(request: Request) -> Any:
    return request.app.state.gateway


async def _owner(request: Request) -> Any:
    return request.scope["inferq.owner"]


async def _is_admin(request: Request) -> Any:
    return request.scope["inferq.admin"]


async def _page(limit: Annotated[int, Query(ge=1, le=1000)] = 20, after: str | None = None) -> Page:
    return Page(limit, after)


TheGateway = Annotated[Gateway, Depends(_gateway)]
IdempotencyKey = Annotated[str | None, Header(max_length=255)]
Owner = Annotated[str, Depends(_owner)]
IsAdmin = Annotated[bool, Depends(_is_admin)]
Paging = Annotated[Page, Depends(_page)]
