"""HTTP requests to addresses that users choose. They reach only the public internet and the networks allowed."""

import asyncio
import ipaddress
import socket
import ssl
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager
from functools import cache
from typing import Any

import httpx

from inferq_shared.errors import InferqError, describe

Network = ipaddress.IPv4Network | ipaddress.IPv6Network
_MAX_REDIRECTS = 5
_DOWNLOADS_AT_ONCE = 8
# IPv6 ranges whose last 32 bits are an IPv4 address that the packet ends up at.
_WRAPPED_IPV4 = [ipaddress.IPv6Network(prefix) for prefix in ("::ffff:0:0/96", "64:ff9b::/96")]


def download(
    urls: Sequence[str], allowed: Collection[Network], max_bytes: int, total_bytes: int, timeout_s: float
) -> list[bytes]:
    """`max_bytes` limits each file. `total_bytes` and `timeout_s` limit all of them together."""
    received = 0
    at_once = asyncio.Semaphore(_DOWNLOADS_AT_ONCE)

    async def read(response: httpx.Response) -> bytes:
        nonlocal received
        if not response.is_success:
            raise InferqError(f"the server answered {response.status_code}")
        data = bytearray()
        # Raw, since a small compressed body can inflate without bound.
        async for chunk in response.aiter_raw():
            data += chunk
            received += len(chunk)
            if len(data) > max_bytes:
                raise InferqError(f"it is larger than {max_bytes // 2**20} MB")
            if received > total_bytes:
                raise InferqError(f"together with the others it is larger than {total_bytes // 2**20} MB")
        return bytes(data)

    async def follow(url: httpx.URL) -> bytes:
        for _ in range(_MAX_REDIRECTS + 1):
            async with at_once, request("GET", url, allowed, {"Accept-Encoding": "identity"}) as response:
                if not response.has_redirect_location:
                    return await read(response)
                url = url.join(response.headers["location"])
        raise InferqError("it redirects too often")

    async def follow_all() -> list[bytes]:
        async with asyncio.timeout(timeout_s):
            return await asyncio.gather(*map(follow, list(map(httpx.URL, urls))))

    try:
        return asyncio.run(follow_all())
    except TimeoutError:
        raise InferqError(f"it took longer than {timeout_s:g} s") from None
    except (httpx.InvalidURL, ValueError) as error:
        raise InferqError(f"it is not a valid URL: {error}") from None


@asynccontextmanager
async def request(
    method: str, url: httpx.URL, allowed: Collection[Network], headers: dict[str, str], **options: Any
) -> AsyncIterator[httpx.Response]:
    """One request, following no redirect. The caller bounds its time."""
    if url.scheme not in ("http", "https") or not url.host:
        raise InferqError("it is not an http(s) URL")
    host = url.raw_host.decode()
    headers = {"Host": url.netloc.decode(), "User-Agent": "inferq", **headers}
    try:
        addresses = await _resolve(host, allowed)
        async with httpx.AsyncClient(verify=_tls(), trust_env=False, timeout=None) as client:
            for address in addresses:
                # To the address that was checked: a second look-up could give another.
                pinned = url.copy_with(host=address)
                built = client.build_request(
                    method, pinned, headers=headers, extensions={"sni_hostname": host}, **options
                )
                try:
                    response = await client.send(built, stream=True)
                except httpx.ConnectError:
                    if address == addresses[-1]:
                        raise
                else:
                    yield response
                    return
    except (httpx.HTTPError, OSError, OverflowError, UnicodeError) as error:
        raise InferqError(describe(error)) from None


def is_permitted(address: str, allowed: Collection[Network]) -> bool:
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        wrapped = any(ip in network for network in _WRAPPED_IPV4)
        ip = ipaddress.IPv4Address(ip.packed[-4:]) if wrapped else ip.sixtofour or ip
    public = ip.is_global and not (ip.is_multicast or ip.is_reserved or getattr(ip, "is_site_local", False))
    return public or any(ip in network for network in allowed)


def not_public(host: str) -> str:
    return f"{host} is not a public address; the setting allowed_networks can permit it"


async def _resolve(host: str, allowed: Collection[Network]) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    addresses = [
        address for address in dict.fromkeys(str(info[4][0]) for info in found) if is_permitted(address, allowed)
    ]
    if not addresses:
        raise InferqError(not_public(host))
    return addresses


@cache
def _tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()
