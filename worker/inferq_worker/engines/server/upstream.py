"""HTTP to the server, with its failures sorted into the job's and the server's own."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import httpx
from httpx_sse import EventSource, SSEError

from inferq_shared import jsontext
from inferq_shared.errors import InferqError, describe, prompt_too_long
from inferq_shared.protocol.jobs import Json
from inferq_worker.machine.clock import awake_time

_CONNECT_S = 10
_SHOWN_CHARS = 500
# These say that the server is full or misconfigured, whatever the request is.
_NOT_THE_REQUESTS = {401, 403, 404, 408, 429}
# As vLLM, llama-server and llama-cpp-python word it. Only the last has OpenAI's code.
_TOO_LONG = re.compile(r"context.(length|size)|maximum model length", re.IGNORECASE)


class ServerFault(Exception):
    """The request is to be tried again."""

    def __init__(self, message: str, status: int | None = None, retry_after_s: float = 0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after_s = retry_after_s


class Upstream:
    def __init__(self, url: str, api_key: str | None) -> None:
        self._url = url.rstrip("/")
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )
        self._certificates = httpx.create_ssl_context()
        # A client for each connection: one pool's work for a request grows with the number in flight.
        self._idle: list[httpx.AsyncClient] = []
        self._deadlines: set[asyncio.Timeout] = set()
        self._heard_at = 0.0

    async def ask(self, path: str, body: Json | None = None) -> Json:
        """`path` is below the base URL, or with `../` beside it."""
        async with self._response(path, body) as response:
            return _parsed(await response.aread())

    async def stream(self, path: str, body: Json, on_chunk: Callable[[Json], None]) -> None:
        async with self._response(path, body) as response:
            async for event in EventSource(response).aiter_sse():
                if event.data and event.data != "[DONE]":
                    self._heard_at = awake_time()
                    on_chunk(_parsed(event.data))

    def break_off_if_silent(self, timeout_s: float) -> bool:
        """One request may wait any time in the server's own queue, so only silence on all of them is a hang."""
        if silent := bool(self._deadlines) and awake_time() - self._heard_at > timeout_s:
            while self._deadlines:
                self._deadlines.pop().reschedule(0)
        return silent

    @asynccontextmanager
    async def _response(self, path: str, body: Json | None) -> AsyncIterator[httpx.Response]:
        client = self._idle.pop() if self._idle else self._new_client()
        method, content = ("GET", None) if body is None else ("POST", jsontext.dump(body))
        if not self._deadlines:
            self._heard_at = awake_time()
        self._deadlines.add(deadline := asyncio.timeout(None))
        status = None
        try:
            async with deadline, client.stream(method, f"{self._url}/{path}", content=content) as response:
                if not response.is_success:
                    raise _failure(response.status_code, await response.aread(), response.headers.get("Retry-After"))
                status = response.status_code
                yield response
                self._heard_at = awake_time()
        except TimeoutError:
            raise ServerFault("The server has said nothing for longer than hang_timeout_s.") from None
        except (httpx.HTTPError, SSEError) as error:
            raise ServerFault(f"The connection to the server failed: {describe(error)}", status) from None
        finally:
            self._deadlines.discard(deadline)
            self._idle.append(client)

    def _new_client(self) -> httpx.AsyncClient:
        timeout = httpx.Timeout(None, connect=_CONNECT_S)
        return httpx.AsyncClient(headers=self._headers, timeout=timeout, verify=self._certificates, trust_env=False)


def _parsed(text: str | bytes) -> Json:
    try:
        reply = json.loads(text)
    except ValueError:
        reply = None
    if not isinstance(reply, dict):
        raise ServerFault("The server's reply is not a JSON object.")
    if error := reply.get("error"):
        # A stream has already said 200.
        code = error.get("code") if isinstance(error, dict) else None
        raise _failure(code if isinstance(code, int) else 500, text)
    return reply


def _failure(status: int, body: str | bytes, retry_after: str | None = None) -> Exception:
    text = body if isinstance(body, str) else body.decode(errors="replace")
    said: Any = text
    with suppress(ValueError):
        said = json.loads(text)
    for name in ("error", "message", "detail"):
        said = said.get(name, said) if isinstance(said, dict) else said
    message = str(said).strip()[:_SHOWN_CHARS]
    if 400 <= status < 500 and status not in _NOT_THE_REQUESTS:
        refusal = f"The server refused the request: {message}"
        return prompt_too_long(refusal) if _TOO_LONG.search(message) else InferqError(refusal)
    wait_s = float(retry_after) if retry_after and retry_after.isdecimal() else 0
    return ServerFault(f"The server answered {status}: {message}", status, wait_s)
