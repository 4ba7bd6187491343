"""How JSON, errors, lists and event streams look on the wire."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping, Sequence
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from pydantic import Field
from sse_starlette import EventSourceResponse
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from inferq_shared import jsontext
from inferq_shared.errors import InferqError
from inferq_shared.jobs import Json
from inferq_shared.store.paging import Page

KEEP_ALIVE_S = 10
_STALLED_READER_S = 60
_DATABASE_PATIENCE_S = 4
_RETRY_AFTER = {"Retry-After": "2"}
WebhookUrl = Annotated[str, Field(max_length=2048)]
T = TypeVar("T")
Metadata = Annotated[Json, Field(max_length=64)]

_CODES = {404: "not_found", 405: "method_not_allowed", 413: "too_large"}


class Reply(JSONResponse):
    def render(self, content: Any) -> bytes:
        return jsontext.dump(content)


class _JsonRequest(Request):
    async def json(self) -> Any:
        if not hasattr(self, "_json"):
            self._json = jsontext.parse(await self.body())
            jsontext.require_storable(self._json)
        return self._json


class JsonRoute(APIRoute):
    """Reads a body as batch lines are read, whatever its Content-Type: `curl -d` calls it a form."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            MutableHeaders(scope=request.scope)["content-type"] = "application/json"
            request = _JsonRequest(request.scope, request.receive)
            # Parsed here because FastAPI would replace the error's message.
            await request.json()
            return await handler(request)

        return handle if self.body_field else handler


async def promptly(work: Awaitable[T]) -> T:
    """A frozen database gives no error, so a caller would wait for as long as it stayed frozen."""
    try:
        async with asyncio.timeout(_DATABASE_PATIENCE_S):
            return await work
    except TimeoutError:
        raise InferqError("The database is not answering.", "unavailable") from None


async def _page(limit: Annotated[int, Query(ge=1, le=1000)] = 20, after: str | None = None) -> Page:
    return Page(limit, after)


Paging = Annotated[Page, Depends(_page)]


def list_reply(items: Sequence[Json], more: bool = False) -> Reply:
    first, last = (items[0]["id"], items[-1]["id"]) if items else (None, None)
    return Reply({"object": "list", "data": items, "first_id": first, "last_id": last, "has_more": more})


def deleted_reply(kind: str, item_id: str) -> Reply:
    return Reply({"id": item_id, "object": kind, "deleted": True})


def event_stream(events: AsyncIterator[Json]) -> EventSourceResponse:
    return EventSourceResponse(events, ping=KEEP_ALIVE_S, sep="\n", send_timeout=_STALLED_READER_S)


def error_response(error: InferqError, headers: Mapping[str, str] | None = None) -> Reply:
    return Reply(
        {"error": error.to_json()},
        error.status,
        {**(_RETRY_AFTER if error.status in (429, 503) else {}), **(headers or {})},
    )


async def _handle_error(_: Request, error: Exception) -> Response:
    match error:
        case InferqError():
            return error_response(error)
        case RequestValidationError():
            # A location begins with "body", "query" or "header".
            problems = [{**problem, "loc": problem["loc"][1:]} for problem in error.errors()]
            return error_response(InferqError.from_validation(problems))
        case HTTPException():
            code = _CODES.get(error.status_code, "invalid_request")
            return error_response(InferqError(error.detail, code), error.headers)
        case ClientDisconnect():
            return error_response(InferqError("The request ended early."))
    return error_response(InferqError("Something went wrong in inferq. Its log has the details.", "internal_error"))


ERROR_HANDLERS: dict[int | type[Exception], Callable[[Request, Any], Coroutine[Any, Any, Response]]] = dict.fromkeys(
    (InferqError, RequestValidationError, HTTPException, ClientDisconnect, Exception), _handle_error
)
