"""Starts a server, or finds one that is running."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from tenacity import AsyncRetrying, retry_if_exception, wait_fixed

from inferq_shared.errors import InferqError
from inferq_shared.settings import ModelSettings
from inferq_shared.settings.model import REMOTE
from inferq_worker.engines.base import Runner, Share
from inferq_worker.engines.server import vllm
from inferq_worker.engines.server.discovery import Server, discover, find_card
from inferq_worker.engines.server.planner import Planner
from inferq_worker.engines.server.pooling import PoolingServer
from inferq_worker.engines.server.pooling_runner import PoolingRunner
from inferq_worker.engines.server.process import OwnedServer
from inferq_worker.engines.server.runner import ServerRunner
from inferq_worker.engines.server.upstream import ServerFault, Upstream
from inferq_worker.machine.gpus import vram_bytes_of

# Ollama reads a model's weights at its first request.
_LONGEST_FIRST_ANSWER_S = 600


def load(settings: ModelSettings, share: Share) -> Runner[Any]:
    if settings.command:
        return _start(settings, share, settings.command, {})
    runner = _connect(settings, share, Upstream(settings.source, settings.upstream_api_key), None)
    runner.device = REMOTE
    return runner


def load_vllm(settings: ModelSettings, share: Share) -> Runner[Any]:
    return _start(settings, share, vllm.command_for(settings), vllm.VARIABLES)


def _start(settings: ModelSettings, share: Share, command: Sequence[str], variables: Mapping[str, str]) -> Runner[Any]:
    owned = OwnedServer(command, share.threads, variables, settings.upstream_api_key)
    try:
        runner = _connect(settings, share, Upstream(owned.url, owned.api_key), owned)
        owned.require_loopback()
    except BaseException:
        owned.kill()
        raise
    owned.loading = False
    # A server takes its GPU memory as it starts.
    vram_bytes = None if settings.device == "cpu" else vram_bytes_of({process.pid for process in owned.processes})
    runner.device = settings.device_of() or ("cpu" if vram_bytes is None else "cuda:0")
    runner.vram_bytes = (lambda: vram_bytes) if vram_bytes else None
    return runner


def _connect(settings: ModelSettings, share: Share, upstream: Upstream, owned: OwnedServer | None) -> Runner[Any]:
    async def look() -> Server | PoolingServer:
        if owned:
            owned.require_running()
        try:
            async with asyncio.timeout(_LONGEST_FIRST_ANSWER_S):
                if kind := settings.pooling_kind:
                    model = (await find_card(upstream, settings))["id"]
                    await (pooling := PoolingServer(upstream, model, kind, settings.defaults)).probe()
                    return pooling
                return await discover(upstream, settings, takes_priority=settings.engine == "vllm")
        except TimeoutError:
            raise InferqError(f"The server gave no answer in {_LONGEST_FIRST_ANSWER_S} s.") from None

    def is_starting(error: BaseException) -> bool:
        return bool(owned) and isinstance(error, ServerFault) and error.status in (None, 503)

    loop = asyncio.Runner()
    try:
        server: Any = loop.run(AsyncRetrying(retry=retry_if_exception(is_starting), wait=wait_fixed(0.1))(look))
    except ServerFault as fault:
        hints = {401: "Check upstream_api_key.", 404: "Check upstream_model, and that the URL ends in /v1."}
        raise InferqError(f"{fault} {hints.get(fault.status or 0, '')}".strip()) from None
    if isinstance(server, PoolingServer):
        return PoolingRunner(loop, server, settings, owned)
    return ServerRunner(loop, server, Planner(server.bodies, settings, share.allowed_networks), owned)
