"""Who may call, and how much they may send. Both are settled before a body is read."""

import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from inferq_api.http import error_response
from inferq_shared.errors import InferqError
from inferq_shared.limits import MAX_FILE_BYTES, MAX_REQUEST_BYTES, too_large
from inferq_shared.settings import is_loopback

_OPEN_PATHS = ("/health", "/ready")
_MULTIPART_ALLOWANCE_BYTES = 2**16


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app = app
        self._api_key = api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _OPEN_PATHS:
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        refusal = _check_key(headers, self._api_key) if self._api_key else _check_origin(headers)
        if refusal:
            return await error_response(refusal)(scope, receive, send)
        return await self._app(scope, _limit_body(scope, headers, receive), send)


def _check_key(headers: Headers, api_key: str) -> InferqError | None:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer" and secrets.compare_digest(key.strip().encode("latin-1"), api_key.encode()):
        return None
    return InferqError("Send the API key as the header 'Authorization: Bearer KEY'.", "invalid_api_key")


def _check_origin(headers: Headers) -> InferqError | None:
    """Without a key, a web page in the user's browser could call loopback, directly or by DNS rebinding."""
    host = headers.get("host", "localhost")
    try:
        local = is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        local = False
    if local and headers.get("origin") in (None, f"http://{host}"):
        return None
    return InferqError("Without INFERQ_API_KEY, inferq answers only as localhost, and to no other site.", "forbidden")


def _limit_body(scope: Scope, headers: Headers, receive: Receive) -> Receive:
    upload = scope["path"] == "/v1/files"
    allowed = MAX_FILE_BYTES + _MULTIPART_ALLOWANCE_BYTES if upload else MAX_REQUEST_BYTES
    declared = int(headers.get("content-length", 0))
    received = 0

    async def limited_receive() -> Message:
        nonlocal received
        if declared <= allowed:
            message = await receive()
            received += len(message.get("body", b""))
            if received <= allowed:
                return message
        # FastAPI turns any other exception from reading a body into a bare 400.
        error = too_large("file", MAX_FILE_BYTES) if upload else too_large("request", MAX_REQUEST_BYTES)
        raise HTTPException(error.status, error.message)

    return limited_receive
