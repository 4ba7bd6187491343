"""How request bodies are read: within a size, a time and a shared budget, and parsed off the event loop."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from starlette.datastructures import MutableHeaders
from starlette.types import Message, Receive

from inferq_shared import jsontext
from inferq_shared.errors import InferqError
from inferq_shared.limits import MAX_FILE_BYTES, MAX_REQUEST_BYTES, too_large

Handler = Callable[[Request], Coroutine[Any, Any, Response]]

# Such a body needs no budget and no thread.
_SMALL_BYTES = 2**16
_MULTIPART_ALLOWANCE_BYTES = 2**16
_BUDGET_WAIT_S = 60
# A body may pause for this long, and must keep up this rate.
_STALL_S = 20
_MIN_BYTES_A_SECOND = 20_000


class Budget:
    """The bytes of the bodies that are being read and stored. A key gets at most half. The rest wait, unread."""

    def __init__(self, total_bytes: int) -> None:
        self._total_bytes = total_bytes
        self._held: Counter[str] = Counter()
        self._released = asyncio.Condition()

    @asynccontextmanager
    async def holding(self, owner: str, size: int) -> AsyncIterator[None]:
        def fits() -> bool:
            return self._held[owner] + size <= self._total_bytes // 2 and self._held.total() + size <= self._total_bytes

        if size <= _SMALL_BYTES:
            yield
            return
        try:
            async with asyncio.timeout(_BUDGET_WAIT_S), self._released:
                await self._released.wait_for(fits)
                self._held[owner] += size
        except TimeoutError:
            raise InferqError("Too many large requests are being sent at once.", "rate_limit_exceeded") from None
        try:
            yield
        finally:
            self._held[owner] -= size
            async with self._released:
                self._released.notify_all()


class _BodyRoute(APIRoute):
    """The body is freed when the route returns, so a route that waits should do that in its response."""

    what: str
    limit_bytes: int
    allowance_bytes = 0
    budget: Budget

    async def read(self, request: Request) -> Request:
        """Returns a request that holds the parsed body. FastAPI itself would replace an error's message."""
        raise NotImplementedError

    def get_route_handler(self) -> Handler:
        handler, allowed = super().get_route_handler(), self.limit_bytes + self.allowance_bytes

        async def handle(request: Request) -> Response:
            chunked = "transfer-encoding" in request.headers
            if (size := allowed if chunked else int(request.headers.get("content-length", 0))) > allowed:
                raise too_large(self.what, self.limit_bytes)
            async with self.budget.holding(request.scope["inferq.owner"], size):
                return await handler(await self.read(Request(request.scope, self._bounded(request.receive))))

        return handle if self.body_field else handler

    def _bounded(self, receive: Receive) -> Receive:
        received, started_at = 0, time.monotonic()

        async def bounded_receive() -> Message:
            nonlocal received
            behind_s = time.monotonic() - started_at - received / _MIN_BYTES_A_SECOND
            try:
                async with asyncio.timeout(_STALL_S - max(0, behind_s)):
                    message = await receive()
            except TimeoutError:
                raise InferqError(f"The {self.what} stopped arriving.", "request_timeout") from None
            if (received := received + len(message.get("body", b""))) > self.limit_bytes + self.allowance_bytes:
                raise too_large(self.what, self.limit_bytes)
            return message

        return bounded_receive


class JsonRequest(Request):
    """`json` gives FastAPI the validated model, which it takes as it is. `sent` is the JSON itself."""

    sent: Any
    validated: BaseModel

    async def body(self) -> bytes:
        return b"{}"

    async def json(self) -> BaseModel:
        return self.validated


class JsonRoute(_BodyRoute):
    """Reads a body as batch lines are read, whatever its Content-Type: `curl -d` calls it a form."""

    what, limit_bytes, budget = "request", MAX_REQUEST_BYTES, Budget(4 * MAX_REQUEST_BYTES)

    async def read(self, request: Request) -> Request:
        MutableHeaders(scope=request.scope)["content-type"] = "application/json"
        data, parsed = await request.body(), JsonRequest(request.scope)
        small = len(data) <= _SMALL_BYTES
        parsed.sent, parsed.validated = self._parse(data) if small else await asyncio.to_thread(self._parse, data)
        return parsed

    def _parse(self, data: bytes) -> tuple[Any, BaseModel]:
        assert self.body_field
        jsontext.require_parsable(data)
        jsontext.require_storable(sent := jsontext.parse(data))
        model: Any = self.body_field.field_info.annotation
        try:
            return sent, model.model_validate(sent)
        except ValidationError as error:
            raise InferqError.from_validation(error.errors()) from None


class UploadRoute(_BodyRoute):
    """An upload waits in the folder for temporary files, so this budget is one of disk."""

    what, limit_bytes, allowance_bytes = "file", MAX_FILE_BYTES, _MULTIPART_ALLOWANCE_BYTES
    budget = Budget(4 * (MAX_FILE_BYTES + _MULTIPART_ALLOWANCE_BYTES))

    async def read(self, request: Request) -> Request:
        try:
            await request.form(max_files=2, max_fields=8)
        except OSError as error:
            raise InferqError(
                f"The upload cannot be kept in the temporary folder: {error.strerror}.", "unavailable"
            ) from None
        return request
