"""How a JSON body is read."""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import MutableHeaders

from inferq_shared import jsontext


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
