"""One try at getting a call's answer from the server."""

import asyncio
from collections.abc import Callable
from functools import partial

from inferq_shared.errors import InferqError
from inferq_shared.limits import MAX_SAMPLINGS
from inferq_shared.protocol.jobs import Json
from inferq_shared.protocol.text.requests import ChatRequest, CompletionRequest, TextRequest
from inferq_shared.protocol.usage import Usage
from inferq_worker.engines.server.bodies import Bodies
from inferq_worker.engines.server.call import Call
from inferq_worker.engines.server.choices import choose
from inferq_worker.engines.server.markers import MarkerGuard
from inferq_worker.engines.server.reply import Reply
from inferq_worker.engines.server.upstream import ServerFault, Upstream
from inferq_worker.text.output.validation import checker_for, for_resampling, misfit_error, promises_of
from inferq_worker.text.prompts.fitting import longest_marked_chars, no_room, room_to_leave, with_parts_cut

# How much of a truncated part is kept for the next try. A server refuses a long prompt before it computes any of it.
_KEPT_FRACTION = 0.9

OnDelta = Callable[[Json], None]


class EmptyStream(ServerFault):
    """llama-cpp-python says 200 before it looks at a streamed request, so that is all that its refusal shows."""


def can_relay(request: TextRequest) -> bool:
    """Whether what the server writes first is sure to be the answer, and can be had as it is written."""
    truncates = isinstance(request, ChatRequest) and longest_marked_chars(request)
    # Nothing says how much of a schema a server enforces, so any answer to one may have to be sampled again.
    may_resample = not request.stream and promises_of(request)
    return _can_stream(request) and not request.choices and not truncates and not may_resample


def _can_stream(request: TextRequest) -> bool:
    """llama-server refuses a stream with both tools and log probabilities, and vLLM one with `prompt_logprobs`."""
    if isinstance(request, CompletionRequest):
        return not request.reports_prompt
    return not (isinstance(request, ChatRequest) and request.logprobs and request.callable_functions)


class Exchange:
    def __init__(self, upstream: Upstream, bodies: Bodies, picks_slots: bool) -> None:
        """`picks_slots` is for a server with no other clients, since a request waits for the slot that it names."""
        self._picks_slots = picks_slots
        self._upstream = upstream
        self._bodies = bodies
        self._markers = MarkerGuard(upstream, bodies.dialect, bodies.model)

    async def answer(self, call: Call, on_delta: OnDelta | None) -> Reply:
        """With `on_delta`, the server is asked for a stream. Raises InferqError or ServerFault."""
        request, promises = call.request, promises_of(call.request)
        checker = checker_for(call.attempt.job.owner)
        discarded: list[Usage] = []
        while True:
            reply = await self._fitted(call, request, on_delta)
            check = promises and asyncio.wrap_future(checker.submit(promises.misfits, [reply.choice]))
            if not check or not (misfits := await check):
                break
            discarded.append(reply.usage)
            if call.has_output or len(discarded) == MAX_SAMPLINGS:
                raise misfit_error(misfits[0], len(discarded))
            request = for_resampling(call.request, len(discarded))
        for usage in discarded:
            reply.usage = reply.usage._replace(
                output_tokens=reply.usage.output_tokens + usage.output_tokens,
                reasoning_tokens=reply.usage.reasoning_tokens + usage.reasoning_tokens,
            )
        # A server does not say whether it cut the prompt. One that has just the length to keep probably was.
        reply.truncated |= reply.usage.input_tokens == self._bodies.kept_tokens(request)
        return reply

    async def _fitted(self, call: Call, request: ChatRequest | CompletionRequest, on_delta: OnDelta | None) -> Reply:
        if not isinstance(request, ChatRequest) or not (longest := longest_marked_chars(request)):
            return await self._answer(call, request, on_delta)
        chars = longest
        while chars:
            try:
                reply = await self._answer(call, with_parts_cut(request, chars), on_delta)
            except InferqError as error:
                if error.code != "context_length_exceeded":
                    raise
            else:
                if not _lacked_room(request, reply):
                    reply.truncated = chars < longest
                    return reply
            chars = int(chars * _KEPT_FRACTION)
        raise no_room()

    async def _answer(self, call: Call, request: ChatRequest | CompletionRequest, on_delta: OnDelta | None) -> Reply:
        slot = call.slot if self._picks_slots else None
        body = await self._markers.escaped(self._bodies.of(call.attempt.job, request, slot))
        on_delta = on_delta if _can_stream(request) else None
        if request.choices:
            return await choose(self._bodies, request, body, partial(self._ask, request, on_delta=on_delta))
        reply = await self._ask(request, body, on_delta)
        _require_call(request, reply)
        return reply

    async def _ask(self, request: TextRequest, body: Json, on_delta: OnDelta | None) -> Reply:
        path, reply = "chat/completions" if isinstance(request, ChatRequest) else "completions", Reply(request)
        if not on_delta:
            reply.add(await self._upstream.ask(path, body))
        else:
            streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
            try:
                await self._upstream.stream(path, streamed, lambda c: on_delta(d) if (d := reply.add(c)) else None)
            except ServerFault as fault:
                raise fault if reply.deltas or fault.status != 200 else EmptyStream(str(fault)) from None
        if not reply.choice.finish_reason:
            fault_type = ServerFault if reply.deltas else EmptyStream
            raise fault_type("The server's answer broke off.")
        if not any(reply.usage):
            # A token comes in a chunk of its own, and the prompt is still in the server's cache.
            (counted := Reply(request)).add(
                await self._upstream.ask(path, body | {"max_tokens": 1}) if on_delta else {}
            )
            reply.usage = Usage(counted.usage.input_tokens, output_tokens=reply.deltas)
        return reply


def _lacked_room(request: ChatRequest, reply: Reply) -> bool:
    """An answer that ran out of room has filled the context, which shows its size."""
    usage = reply.usage
    room = room_to_leave(request.max_tokens, usage.input_tokens + usage.output_tokens)
    return reply.choice.finish_reason == "length" and usage.output_tokens < room


def _require_call(request: TextRequest, reply: Reply) -> None:
    """A server that lacks a feature ignores the field."""
    uncut = reply.choice.finish_reason == "stop" and not request.stop and not request.stop_token_ids
    if uncut and isinstance(request, ChatRequest) and request.must_call:
        raise InferqError("The server made no call, though tool_choice asks for one.", "engine_error")
