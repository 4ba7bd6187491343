"""HTTP to a gateway, with every failure as an InferqError."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

import httpx

from inferq_shared.errors import InferqError
from inferq_shared.settings import find_gateway, is_loopback


class Connection:
    def __init__(self, url: str, api_key: str | None) -> None:
        # People paste the openai client's base URL, or a bare host and port.
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        try:
            local = is_loopback(httpx.URL(self.url).host)
        except httpx.InvalidURL as error:
            raise InferqError(f"{url} is not a URL: {error}") from None
        # httpx would quote such a key in its error.
        if api_key and not (api_key.isascii() and api_key.isprintable() and api_key == api_key.strip()):
            raise InferqError("The API key has a stray space, or a character that is not ASCII.", "invalid_api_key")
        # Whether a gateway has ever answered here, as opposed to nothing, or a proxy with nothing behind it.
        self.answered = False
        self._http = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=httpx.Timeout(120, connect=10),
            # A proxy from the environment cannot reach this machine's loopback.
            trust_env=not local,
        )

    def close(self) -> None:
        self._http.close()

    def call(self, method: str, path: str, **options: Any) -> Any:
        with self.stream(method, path, **options) as response:
            response.read()
            try:
                return response.json()
            except ValueError:
                raise InferqError(f"{self.url} is not an inferq gateway.") from None

    @contextmanager
    def stream(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **options) as response:
                if not response.is_success:
                    response.read()
                    raise self._error(response)
                self.answered = True
                yield response
        except httpx.TransportError as error:
            raise InferqError(f"Cannot reach {self.url} ({error}). Is inferq up?", "unavailable") from None

    def _error(self, response: httpx.Response) -> InferqError:
        try:
            error = InferqError.from_json(response.json()["error"])
        except (ValueError, LookupError, TypeError):
            code = "unavailable" if response.is_server_error else "invalid_request"
            return InferqError(f"{self.url} answered {response.status_code} {response.reason_phrase}.", code)
        self.answered = True
        return error


def model_path(name: str) -> str:
    return f"/v1/models/{quote(name, safe='')}"


def connect(url: str | None = None, api_key: str | None = None) -> Connection:
    """What is not given comes from the settings."""
    return Connection(*find_gateway(url, api_key))
