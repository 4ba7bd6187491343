"""Tells a server that is failing from a request that makes it fail, by asking it for one token."""

import asyncio
import logging
from contextlib import suppress

from tenacity import AsyncRetrying, retry_if_exception_type, wait_exponential

from inferq_shared.errors import InferqError
from inferq_worker.engines.server.upstream import ServerFault, Upstream
from inferq_worker.machine.clock import awake_time

log = logging.getLogger(__name__)


async def probe(upstream: Upstream, model: str) -> None:
    """Raises ServerFault. A server that refuses chats, or has too many, is still a working one."""
    body = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    try:
        with suppress(InferqError):
            await upstream.ask("chat/completions", body)
    except ServerFault as fault:
        if fault.status != 429:
            raise


class Health:
    def __init__(self, upstream: Upstream, model: str) -> None:
        self._upstream = upstream
        self._model = model
        self._check: asyncio.Task[bool] | None = None
        self._down_at: float | None = None

    @property
    def down_s(self) -> float:
        return 0 if self._down_at is None else awake_time() - self._down_at

    async def wait_until_up(self) -> bool:
        """Returns whether it already was. Callers share one check."""
        if not self._check or self._check.done():
            self._check = asyncio.create_task(self._probe_until_up())
        return await asyncio.shield(self._check)

    async def _probe_until_up(self) -> bool:
        try:
            await probe(self._upstream, self._model)
        except ServerFault as fault:
            log.warning("%s Its jobs wait.", fault)
        else:
            return True
        self._down_at = awake_time()
        retrying = AsyncRetrying(retry=retry_if_exception_type(ServerFault), wait=wait_exponential(0.1, max=2))
        await retrying(probe, self._upstream, self._model)
        self._down_at = None
        log.info("The server answers again.")
        return False
