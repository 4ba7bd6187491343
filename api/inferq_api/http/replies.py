"""How JSON, errors, lists and event streams look on the wire."""

from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from typing import Any

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from sse_starlette import EventSourceResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from inferq_api.views.pieces import in_pieces
from inferq_shared import jsontext
from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Json

KEEP_ALIVE_S = 10
_STALLED_READER_S = 60
_RETRY_AFTER = {"Retry-After": "2"}

_NO_ROUTE_CODES = {404: "not_found", 405: "method_not_allowed"}


class Reply(JSONResponse):
    def render(self, content: Any) -> bytes:
        return jsontext.dump(content)


def list_reply(items: Sequence[Json], more: bool = False) -> Reply:
    first, last = (items[0]["id"], items[-1]["id"]) if items else (None, None)
    return Reply({"object": "list", "data": items, "first_id": first, "last_id": last, "has_more": more})


def streamed_list_reply(items: Iterable[Json], first_id: str, last_id: str, more: bool) -> StreamingResponse:
    """For items that may be too large to hold together."""

    def parts() -> Iterator[bytes]:
        yield jsontext.dump({"object": "list", "first_id": first_id, "last_id": last_id, "has_more": more})[:-1]
        yield b',"data":['
        for index, item in enumerate(items):
            yield from (b"," if index else b"", jsontext.dump(item))
        yield b"]}"

    return StreamingResponse(in_pieces(parts()), media_type="application/json")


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


def _no_route(request: Request) -> str:
    """The first call builds the OpenAPI description, which is too slow for the event loop."""
    paths, asked = request.app.openapi()["paths"], request.scope["path"]
    hint = " A client's base URL must end in /v1." if f"/v1{asked}" in paths else ""
    routes = "; ".join(f"{', '.join(map(str.upper, methods))} {path}" for path, methods in paths.items())
    return f"There is no route {request.method} {asked}.{hint} The routes are: {routes}."


async def _handle_error(request: Request, error: Exception) -> Response:
    match error:
        case InferqError():
            return error_response(error)
        case RequestValidationError():
            # A location begins with "body", "query" or "header".
            problems = [{**problem, "loc": problem["loc"][1:]} for problem in error.errors()]
            return error_response(InferqError.from_validation(problems))
        case HTTPException() if code := _NO_ROUTE_CODES.get(error.status_code):
            return error_response(InferqError(await run_in_threadpool(_no_route, request), code), error.headers)
        case HTTPException():
            return error_response(InferqError(error.detail), error.headers)
        case ClientDisconnect():
            return error_response(InferqError("The request ended early."))
    return error_response(InferqError("Something went wrong in inferq. Its log has the details.", "internal_error"))


ERROR_HANDLERS: dict[int | type[Exception], Callable[[Request, Any], Coroutine[Any, Any, Response]]] = dict.fromkeys(
    (InferqError, RequestValidationError, HTTPException, ClientDisconnect, Exception), _handle_error
)
