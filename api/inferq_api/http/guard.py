"""Who may call, and how much they may send. Both are settled before a body is read."""

import re
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from inferq_api.http.access import Access
from inferq_api.http.replies import error_response
from inferq_api.http.routes import dashboard
from inferq_shared.errors import InferqError
from inferq_shared.limits import MAX_FILE_BYTES, MAX_REQUEST_BYTES, too_large
from inferq_shared.protocol.jobs import DEFAULT_OWNER
from inferq_shared.settings import is_loopback

# The dashboard's files hold no data, and must load in order to ask for a key.
_OPEN_PATHS = {"/health", "/ready", *dashboard.PATHS}
_ADMIN_ROUTES = re.compile(r"POST /v1/models/.*|GET /metrics\s*", re.DOTALL)
_MULTIPART_ALLOWANCE_BYTES = 2**16


class Guard:
    def __init__(self, app: ASGIApp, access: Access, cors_origins: list[str]) -> None:
        self._app = app
        self._access = access
        self._cors_origins = cors_origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _OPEN_PATHS:
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        try:
            caller = await self._access.identify(headers.get("authorization", ""))
            if caller is None:
                self._require_local(headers)
            elif not caller.admin and _ADMIN_ROUTES.fullmatch(f"{scope['method']} {scope['path']}"):
                raise InferqError("This needs an admin key.", "forbidden")
            # PostgreSQL cannot even compare a text that holds NUL.
            if "\0" in scope["path"] or b"%00" in scope["query_string"]:
                raise InferqError("The URL contains a NUL character.")
        except InferqError as error:
            return await error_response(error)(scope, receive, send)
        scope["inferq.owner"] = caller.owner if caller else DEFAULT_OWNER
        scope["inferq.admin"] = caller is None or caller.admin
        return await self._app(scope, _limit_body(scope, headers, receive), send)

    def _require_local(self, headers: Headers) -> None:
        """Without keys, a web page in the user's browser could call loopback, directly or by DNS rebinding."""
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        try:
            local = is_loopback(urlsplit(f"//{host}").hostname or "")
        except ValueError:
            local = False
        if not local or not (origin in (None, f"http://{host}", *self._cors_origins) or "*" in self._cors_origins):
            raise InferqError("Without API keys, inferq answers only as localhost, and to no other site.", "forbidden")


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
