"""Bounds how long a caller waits for the database."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from inferq_shared.errors import InferqError

_DATABASE_TIMEOUT_S = 4
T = TypeVar("T")


async def with_database_timeout(work: Awaitable[T]) -> T:
    """A frozen database gives no error, so a caller would wait for as long as it stayed frozen."""
    try:
        async with asyncio.timeout(_DATABASE_TIMEOUT_S):
            return await work
    except TimeoutError:
        raise InferqError("The database is not answering.", "unavailable") from None
