"""The engine's thread for a server that embeds or reranks: an event loop with a few calls in flight."""

import asyncio
import logging
import os
import signal
from functools import partial

from inferq_shared.errors import InferqError, describe
from inferq_shared.process import log_failure
from inferq_shared.protocol.jobs import Job, Json
from inferq_shared.settings import ModelSettings
from inferq_worker.embedding.queue import InputQueue, Task
from inferq_worker.engines.base import Attempt, RunContext, Runner
from inferq_worker.engines.server.pooling import PoolingServer, ServerPlan
from inferq_worker.engines.server.process import OwnedServer
from inferq_worker.engines.server.retries import MAX_OWN_FAULTS
from inferq_worker.engines.server.upstream import ServerFault
from inferq_worker.machine.clock import awake_time

log = logging.getLogger(__name__)

# Text Embeddings Inference takes no more by default.
_INPUTS_A_CALL = 32
_TICK_S = 0.25
_FIRST_DELAY_S, _LONGEST_DELAY_S, _LONGEST_RETRY_AFTER_S = 0.1, 4, 60
_OVERLOADED = (429, 503)
# After this long a worker gives its jobs up, so that another can take them, or they can say why they wait.
_LONGEST_OUTAGE_S = 15


class PoolingRunner(Runner[ServerPlan]):
    """A call holds one job's inputs, since a server counts tokens by the call. `slots` inputs are in flight."""

    def __init__(
        self, loop: asyncio.Runner, server: PoolingServer, settings: ModelSettings, owned: OwnedServer | None
    ) -> None:
        self.kinds = [server.kind]
        self.path = f"on a server, {settings.slots} inputs at once"
        self._loop = loop
        self._server = server
        self._owned = owned
        self._free_slots = settings.slots
        self._queue = InputQueue(settings.slots)
        self._plans: dict[Task, ServerPlan] = {}
        self._calls: dict[asyncio.Task[None], Task] = {}
        self._down_at: float | None = None

    def prepare(self, job: Job, body: Json) -> ServerPlan:
        return self._server.plan(body)

    def submit(self, prepared: dict[Attempt, ServerPlan]) -> None:
        self._loop.get_loop().call_soon_threadsafe(self._add, prepared)

    def run_forever(self, context: RunContext) -> None:
        self._loop.run(self._watch(context))

    async def _watch(self, context: RunContext) -> None:
        leaving = False
        while True:
            context.watchdog.note_progress()
            (context.cores.mark_busy if self._plans else context.cores.mark_idle)()
            for task in list(self._plans):
                task.settle_if_over()
            self._server.upstream.break_off_if_silent(context.watchdog.timeout_s)
            if self._owned:
                self._owned.require_running()
            if self._calls and self._down_at and awake_time() - self._down_at > _LONGEST_OUTAGE_S and not leaving:
                log.warning("The server is still down. This worker hands its jobs back, and starts again.")
                os.kill(os.getpid(), signal.SIGTERM)
                leaving = True
            await asyncio.sleep(_TICK_S)

    def _add(self, prepared: dict[Attempt, ServerPlan]) -> None:
        loop = asyncio.get_running_loop()
        for attempt, plan in prepared.items():
            self._plans[task := self._queue.add(attempt, plan.answers, range(len(plan.inputs)))] = plan
            attempt.outcome.add_done_callback(partial(loop.call_soon_threadsafe, partial(self._drop, task)))
        self._fill()

    def _drop(self, task: Task, _: object) -> None:
        del self._plans[task]
        for call in (call for call, own in self._calls.items() if own is task):
            call.cancel()

    def _fill(self) -> None:
        while self._free_slots and (task := self._queue.peek()):
            places = [self._queue.take(task) for _ in range(min(len(task.waiting), _INPUTS_A_CALL, self._free_slots))]
            self._free_slots -= len(places)
            self._calls[call := asyncio.create_task(self._run(task, self._plans[task], places))] = task
            call.add_done_callback(partial(self._release, len(places)))

    def _release(self, slots: int, call: asyncio.Task[None]) -> None:
        del self._calls[call]
        self._free_slots += slots
        self._fill()
        if not self._calls:
            self._down_at = None

    async def _run(self, task: Task, plan: ServerPlan, places: list[int]) -> None:
        try:
            await self._answer(plan, places)
            task.settle_if_over()
        except InferqError as error:
            task.attempt.fail(error)
        except Exception as error:
            log_failure(log, "A reply could not be read", error)
            task.attempt.fail(InferqError(f"The server's reply could not be read: {describe(error)}", "engine_error"))

    async def _answer(self, plan: ServerPlan, places: list[int]) -> None:
        """A fault counts against the job only if the server answers a probe just after it."""
        own_faults, delay_s = 0, _FIRST_DELAY_S
        while True:
            try:
                await self._server.answer(plan, places)
            except ServerFault as fault:
                own_faults += fault.status != 429 and await self._is_up() and fault.status not in _OVERLOADED
                if own_faults >= MAX_OWN_FAULTS:
                    message = f"The request failed {own_faults} times on a server that answers others. {fault}"
                    raise InferqError(message, "engine_error") from None
                await asyncio.sleep(max(delay_s, min(fault.retry_after_s, _LONGEST_RETRY_AFTER_S)))
                delay_s = min(2 * delay_s, _LONGEST_DELAY_S)
            else:
                self._down_at = None
                return

    async def _is_up(self) -> bool:
        try:
            await self._server.probe()
        except ServerFault:
            self._down_at = self._down_at or awake_time()
            return False
        self._down_at = None
        return True
