"""Who may call. That is settled before a body is read."""

import re
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from inferq_api.http.access import Access
from inferq_api.http.replies import error_response
from inferq_api.http.routes import dashboard
from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import DEFAULT_OWNER
from inferq_shared.settings import is_loopback

# The dashboard's files hold no data, and must load in order to ask for a key.
_OPEN_PATHS = {"/health", "/ready", *dashboard.PATHS}
_ADMIN_ROUTES = re.compile(r"POST /v1/models/.*|GET /metrics\s*", re.DOTALL)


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
        return await self._app(scope, receive, send)

    def _require_local(self, headers: Headers) -> None:
        """Without keys, a web page in the user's browser could call loopback, directly or by DNS rebinding."""
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        try:
            local = is_loopback(urlsplit(f"//{host}").hostname or "")
        except ValueError:
            local = False
        if not local or not (origin in (None, f"http://{host}", *self._cors_origins) or "*" in self._cors_origins):
            raise InferqError("Without API keys, inferq answers only as localhost, and to no other site.", "forbidden")
