"""The engine's thread: an event loop that holds the calls in flight, and settles their jobs."""

import asyncio
import logging
import os
import signal
from functools import partial

from inferq_shared.errors import InferqError, describe
from inferq_shared.process import log_failure
from inferq_shared.protocol.jobs import Job, Json
from inferq_shared.protocol.kinds import text_kind
from inferq_shared.protocol.text.requests import CompletionRequest
from inferq_shared.protocol.usage import Usage
from inferq_shared.redis.events import EventBatch
from inferq_worker.engines.base import Attempt, RunContext, Runner
from inferq_worker.engines.server.call import Call
from inferq_worker.engines.server.discovery import Server
from inferq_worker.engines.server.exchange import EmptyStream, Exchange, OnDelta, can_relay
from inferq_worker.engines.server.health import Health
from inferq_worker.engines.server.planner import Plan, Planner
from inferq_worker.engines.server.prefixes import SharedCache, SlotCaches
from inferq_worker.engines.server.process import OwnedServer
from inferq_worker.engines.server.reply import Reply
from inferq_worker.engines.server.retries import Retries
from inferq_worker.engines.server.scheduler import Scheduler
from inferq_worker.engines.server.upstream import ServerFault
from inferq_worker.machine.clock import awake_time

log = logging.getLogger(__name__)

_TICK_S = 0.25
# After this long a worker gives its jobs up, so that another can take them, or they can say why they wait.
_LONGEST_OUTAGE_S = 15


class ServerRunner(Runner[Plan]):
    accepts_late = True

    def __init__(self, loop: asyncio.Runner, server: Server, planner: Planner, owned: OwnedServer | None) -> None:
        self._loop = loop
        self._upstream = server.upstream
        self._planner = planner
        self._owned = owned
        self._exchange = Exchange(server.upstream, server.bodies, picks_slots=bool(owned))
        self._health = Health(server.upstream, server.bodies.model)
        self._retries = Retries(self._health)
        most = 1 if server.bodies.dialect.takes_one_request else 2 * server.slots
        cache = (SlotCaches if server.bodies.dialect.caches_by_slot else SharedCache)(server.slots)
        self._scheduler = Scheduler(server.slots, most, cache, self._run)
        # Each job's calls, with the replies of those that have ended.
        self._jobs: dict[Attempt, dict[Call, Reply | None]] = {}
        # A batch's lines are cheaper unstreamed, unless they take so long that the silence looks like a hang.
        self._streams_lines = False
        self.kinds = server.kinds
        self.path = f"on {server.bodies.dialect.name}, {server.slots} at once"

    def prepare(self, job: Job, body: Json) -> Plan:
        return self._planner.plan(job, body)

    def submit(self, prepared: dict[Attempt, Plan]) -> None:
        self._loop.get_loop().call_soon_threadsafe(self._add, prepared)

    def run_forever(self, context: RunContext) -> None:
        self._publish = context.publish
        self._loop.run(self._watch(context))

    async def _watch(self, context: RunContext) -> None:
        leaving = False
        while True:
            context.watchdog.note_progress()
            (context.cores.mark_busy if self._jobs else context.cores.mark_idle)()
            for call in list(self._scheduler.running):
                call.attempt.fail_if_overdue(awake_time() - call.started_at if call.started_at else 0)
            self._streams_lines |= self._upstream.break_off_if_silent(context.watchdog.timeout_s)
            # An owned server is a part of its worker, so a job that crashes it is found as any other is.
            if self._owned:
                self._owned.require_running()
            if self._health.down_s > _LONGEST_OUTAGE_S and not leaving:
                if self._owned:
                    raise InferqError("The server keeps failing.")
                log.warning("The server is still down. This worker hands its jobs back, and starts again.")
                os.kill(os.getpid(), signal.SIGTERM)
                leaving = True
            await asyncio.sleep(_TICK_S)

    def _add(self, prepared: dict[Attempt, Plan]) -> None:
        loop = asyncio.get_running_loop()
        for attempt, plan in prepared.items():
            calls = [Call(attempt, request, index, blocks) for index, (request, blocks) in enumerate(plan.answers)]
            self._jobs[attempt] = dict.fromkeys(calls)
            for call in calls:
                self._scheduler.add(call)
            attempt.outcome.add_done_callback(partial(loop.call_soon_threadsafe, partial(self._drop, attempt)))
        self._scheduler.fill()

    def _drop(self, attempt: Attempt, _: object) -> None:
        if unfinished := [call for call, reply in self._jobs.pop(attempt).items() if not reply]:
            for call in unfinished:
                self._scheduler.remove(call)
            # The other jobs of a cancelled batch are dropped first.
            asyncio.get_running_loop().call_soon(self._scheduler.fill)

    async def _run(self, call: Call) -> None:
        try:
            if reply := await self._answer(call):
                self._record(call, reply)
        except InferqError as error:
            call.attempt.fail(error)
        except Exception as error:
            log_failure(log, "A reply could not be read", error)
            call.attempt.fail(InferqError(f"The server's reply could not be read: {describe(error)}", "engine_error"))

    async def _answer(self, call: Call) -> Reply | None:
        relays = not call.is_line and can_relay(call.request)
        may_stream = True
        while not call.has_output:
            streams = may_stream and (relays or call.leads or self._streams_lines)
            on_delta = partial(self._on_delta, call, relays) if streams else None
            try:
                reply = await self._try(call, on_delta)
            except ServerFault as fault:
                call.started_at = None
                may_stream = not isinstance(fault, EmptyStream) or self._streams_lines
                await self._retries.back_off(call, fault)
            else:
                if relays and not streams:
                    self._relay(call, reply.choice.as_deltas())
                return reply
        # The next attempt starts the stream afresh, and tells its subscribers so.
        call.attempt.hand_back()
        return None

    async def _try(self, call: Call, on_delta: OnDelta | None) -> Reply:
        try:
            async with self._retries.turn(call):
                call.started_at = awake_time()
                return await self._exchange.answer(call, on_delta)
        finally:
            self._scheduler.require_running(call)

    def _on_delta(self, call: Call, relays: bool, delta: Json) -> None:
        self._scheduler.require_running(call)
        if call.leads:
            self._scheduler.prompt_was_read(call)
        if relays:
            self._relay(call, [delta])

    def _relay(self, call: Call, deltas: list[Json]) -> None:
        if deltas and not call.attempt.outcome.done():
            place = {"index": call.index} if len(self._jobs[call.attempt]) > 1 else {}
            call.has_output = True
            opening = [] if call.attempt.has_output else call.attempt.begin(None, [])
            self._publish(EventBatch([*opening, *(call.attempt.record(delta | place) for delta in deltas)]))

    def _record(self, call: Call, reply: Reply) -> None:
        attempt, replies = call.attempt, self._jobs[call.attempt]
        replies[call] = reply
        self._scheduler.remove(call, reply.usage.output_tokens)
        self._scheduler.fill()
        kind, ended = text_kind(attempt.job.kind), {call: reply for call, reply in replies.items() if reply}
        # A prompt counts once, however many answers it has.
        usages = [
            reply.usage._replace(input_tokens=0, cached_tokens=0) if other.index % call.request.n else reply.usage
            for other, reply in ended.items()
        ]
        usage = Usage(*map(sum, zip(*usages, strict=True)))
        echoes = isinstance(call.request, CompletionRequest) and call.request.reports_prompt
        kind.require_room(call.request, usage.output_tokens + echoes * call.request.n * usage.input_tokens)
        if len(ended) == len(replies):
            choices, truncated = [r.choice for r in ended.values()], any(r.truncated for r in ended.values())
            seconds = awake_time() - min(other.started_at or awake_time() for other in ended)
            speed = round(usage.output_tokens / seconds, 1) if seconds else None
            attempt.succeed(kind.result(attempt.job, choices, usage, truncated), speed)
