"""Who a request comes from."""

import asyncio
import secrets
import time
from dataclasses import dataclass

from inferq_api.timeouts import with_database_timeout
from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import DEFAULT_OWNER
from inferq_shared.store import keys
from inferq_shared.store.database import Database

# A revoked key works for at most this long.
_FRESH_S = 1


@dataclass(frozen=True)
class Caller:
    owner: str
    admin: bool


_OPERATOR = Caller(DEFAULT_OWNER, admin=True)


class Access:
    def __init__(self, database: Database, api_key: str | None) -> None:
        self._database = database
        self._api_key = api_key
        self._stored: dict[str, Caller | None] = {}
        self._read_at = -float("inf")
        self._reading = asyncio.Lock()

    async def identify(self, authorization: str) -> Caller | None:
        """None if there are no keys at all, and so nobody to tell apart."""
        scheme, _, given = authorization.partition(" ")
        key = given.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if self._api_key and secrets.compare_digest(key, self._api_key.encode()):
            return _OPERATOR
        digest, asked_at = keys.digest(key), time.monotonic()
        # A key that was made a moment ago works at once.
        unknown = key.startswith(b"iq-") and digest not in self._stored
        if self._read_at < (read_since := asked_at if unknown else asked_at - _FRESH_S):
            await with_database_timeout(self._refresh(read_since))
        if caller := self._stored.get(digest):
            return caller
        if self._api_key or self._stored:
            raise InferqError("Send a valid API key as the header 'Authorization: Bearer KEY'.", "invalid_api_key")
        return None

    async def _refresh(self, read_since: float) -> None:
        async with self._reading:
            if self._read_at < read_since:
                started_at = time.monotonic()
                rows = await asyncio.to_thread(self._database.read, keys.every)
                self._stored = {row.digest: None if row.revoked_at else Caller(row.id, row.admin) for row in rows}
                self._read_at = started_at
