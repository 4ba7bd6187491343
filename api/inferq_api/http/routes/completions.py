"""OpenAI's chat and text completions."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing
from functools import partial

from fastapi import APIRouter, Request, Response

from inferq_api.gateway import Gateway
from inferq_api.http.bodies import JsonRoute
from inferq_api.http.calls import Respond, await_acceptance, call, collect, refusal
from inferq_api.http.dependencies import IdempotencyKey, TheGateway
from inferq_api.http.replies import event_stream
from inferq_api.streams.hub import Hub
from inferq_api.streams.relay import Cursor, follow
from inferq_shared import jsontext
from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Job, Json, Kind
from inferq_shared.protocol.kinds import CHAT, COMPLETION, text_kind
from inferq_shared.protocol.text.requests import ChatRequest, CompletionRequest

router = APIRouter(route_class=JsonRoute)


@router.post(CHAT.endpoint)
async def chat_completion(
    gateway: TheGateway, http: Request, body: ChatRequest, idempotency_key: IdempotencyKey = None
) -> Response:
    return await _complete(gateway, http, CHAT.name, body, idempotency_key)


@router.post(COMPLETION.endpoint)
async def completion(
    gateway: TheGateway, http: Request, body: CompletionRequest, idempotency_key: IdempotencyKey = None
) -> Response:
    return await _complete(gateway, http, COMPLETION.name, body, idempotency_key)


async def _complete(
    gateway: Gateway, http: Request, kind: Kind, body: ChatRequest | CompletionRequest, key: str | None
) -> Response:
    respond: Respond = partial(collect, gateway.hub)
    if body.stream:
        respond = partial(_stream, gateway.hub, include_usage=body.stream_options.include_usage)
    return await call(gateway, http, kind, body, key, respond)


async def _stream(hub: Hub, _: Request, job: Job, include_usage: bool) -> Response:
    try:
        chunks = (await await_acceptance(_chunks(hub, job, include_usage)))[1]
    except InferqError as error:
        return refusal(error)

    async def events() -> AsyncIterator[Json]:
        try:
            async with aclosing(chunks):
                async for chunk in chunks:
                    yield _event(chunk)
        except InferqError as error:
            yield _event({"error": error.to_json()})
        yield {"data": "[DONE]"}

    return event_stream(events())


async def _chunks(hub: Hub, job: Job, include_usage: bool) -> AsyncGenerator[Json, None]:
    """The first chunk comes when a worker has accepted the prompt."""
    kind = text_kind(job.kind)
    head = kind.envelope(job, chunk=True) | ({"usage": None} if include_usage else {})

    begun: set[int] = set()

    def chunks(delta: Json, finish_reason: str | None = None) -> Iterator[Json]:
        """A choice's first chunk gives its role."""
        index = delta.get("index", 0)
        if index not in begun:
            begun.add(index)
            yield from chunks({"index": index, "role": "assistant", "content": ""})
        added = {
            name: value for name, value in delta.items() if name not in ("index", "logprobs", "choice_probabilities")
        }
        if added or finish_reason or "logprobs" in delta:
            fields = kind.chunk_fields(added)
            choice = {"index": index, **fields, "logprobs": delta.get("logprobs"), "finish_reason": finish_reason}
            yield {**head, "choices": [choice]}

    async with aclosing(follow(hub, job.id, Cursor())) as events:
        async for name, _, data in events:
            if name == "restart":
                raise InferqError("The worker stopped in the middle of this answer. Ask again.", "worker_lost")
            if name == "done":
                job = data
            elif name == "delta" or data["status"] == "running":
                for chunk in chunks(data if name == "delta" else {}):
                    yield chunk
    if not job.result:
        raise job.failure()
    head |= {name: True for name in ("cached", "truncated") if job.result.get(name)}
    for choice in job.result["choices"]:
        *opening, last = chunks({"index": choice["index"]}, choice["finish_reason"])
        last["choices"][0] |= {name: choice[name] for name in ("choice_probabilities",) if name in choice}
        for chunk in (*opening, last):
            yield chunk
    if include_usage:
        yield {**head, "choices": [], "usage": job.result["usage"]}


def _event(payload: Json) -> Json:
    return {"data": jsontext.dump(payload).decode()}
