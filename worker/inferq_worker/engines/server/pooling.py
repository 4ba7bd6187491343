"""Embeddings and scores from a server: its requests and replies, and what becomes of an input that is too long."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from inferq_shared.errors import InferqError
from inferq_shared.protocol.embedding.requests import EmbeddingRequest, RerankRequest
from inferq_shared.protocol.embedding.vectors import Vectors, from_json
from inferq_shared.protocol.jobs import Json, Kind
from inferq_worker.embedding.answers import Answers, require_dimensions
from inferq_worker.embedding.defaults import Defaults, Request
from inferq_worker.embedding.token_ids import resolve_inputs
from inferq_worker.engines.server.upstream import ServerFault, Upstream

# How much of an input is kept for the next try. A server refuses a long one before it computes any of it.
_KEPT_FRACTION = 0.8
# llama-server says the first with a 500.
_TOO_LONG = re.compile(r"too large to process|max context size")


class ServerPlan(NamedTuple):
    answers: Answers
    # Texts, or token ids.
    inputs: Sequence[Any]
    answer_key: None = None


class PoolingServer:
    def __init__(self, upstream: Upstream, model: str, kind: Kind, defaults: Json) -> None:
        self.upstream = upstream
        self.kind = kind
        self._model = model
        self._defaults = Defaults(kind, defaults)
        self._dimensions = 0
        self._normalizes = False
        self.plan(self._defaults.example.model_dump(exclude_unset=True))

    async def probe(self) -> None:
        """Raises ServerFault while the server cannot answer. Its answer shows what its vectors are like."""
        ((vector,), _) = await self._ask(self._defaults.example, ["Hi"])
        self._dimensions = len(vector)
        self._normalizes = self.kind == "embedding" and bool(abs(np.linalg.norm(vector) - 1) < 0.01)

    def plan(self, body: Json) -> ServerPlan:
        request = self._defaults.apply(body)
        unknown = {
            "prompt_name": request.prompt_name,
            "truncate_prompt_tokens": request.truncate_prompt_tokens not in (None, -1),
            "max_tokens_per_doc": isinstance(request, RerankRequest) and request.max_tokens_per_doc,
        }
        for name in filter(unknown.get, unknown):
            message = f"{name}: a server's model cannot take this, since inferq has neither its prompts nor its tokens"
            raise InferqError(message, "unsupported_parameter", name)
        answers = Answers(request, self._normalizes)
        if isinstance(request, RerankRequest):
            return ServerPlan(answers, request.documents)
        if self._dimensions:
            require_dimensions(request, self._dimensions)
        return ServerPlan(answers, resolve_inputs(request, None))

    async def answer(self, plan: ServerPlan, places: list[int]) -> None:
        """Adds to the plan's answers. After a ServerFault, calling it again asks only for what is missing."""
        if not (places := [place for place in places if not plan.answers.has(place)]):
            return
        try:
            await self._add(plan.answers, places, [plan.inputs[place] for place in places])
        except InferqError as error:
            if error.code != "context_length_exceeded":
                raise
            if len(places) > 1:
                # The server does not say which input it was.
                await self.answer(plan, places[: len(places) // 2])
                await self.answer(plan, places[len(places) // 2 :])
            elif not (plan.answers.request.truncates and await self._add_shortened(plan, places[0])):
                plan.answers.refuse_as_too_long(places[0], error.message)

    async def _add_shortened(self, plan: ServerPlan, place: int) -> bool:
        kept = plan.inputs[place]
        # Token ids may end in the one that is pooled.
        while isinstance(kept, str) and (kept := kept[: int(len(kept) * _KEPT_FRACTION)]):
            try:
                await self._add(plan.answers, [place], [kept])
            except InferqError as error:
                if error.code != "context_length_exceeded":
                    raise
            else:
                plan.answers.mark_truncated(place)
                return True
        return False

    async def _add(self, answers: Answers, places: list[int], inputs: list[Any]) -> None:
        outputs, tokens = await self._ask(answers.request, inputs)
        answers.tokens += tokens
        for place, output in zip(places, outputs, strict=True):
            answers.add(place, output)

    async def _ask(self, request: Request, inputs: list[Any]) -> tuple[list[Vectors], int]:
        # `dimensions` is applied here, since a server that lacks it ignores it.
        path, body = "embeddings", {"input": inputs, "encoding_format": "base64"}
        if not isinstance(request, EmbeddingRequest):
            path, body = "rerank", {"query": request.query, "documents": inputs}
        try:
            reply = await self.upstream.ask(path, {"model": self._model, **body})
        except (ServerFault, InferqError) as error:
            if _TOO_LONG.search(str(error)):
                raise InferqError(str(error), "context_length_exceeded") from None
            raise
        return _outputs(reply, len(inputs)), int((reply.get("usage") or {}).get("total_tokens") or 0)


def _outputs(reply: Json, count: int) -> list[Vectors]:
    try:
        entries = {entry["index"]: entry for entry in reply.get("data") or reply["results"]}
        ordered = (entries[index] for index in range(count))
        outputs = [from_json(entry.get("embedding") or [float(entry["relevance_score"])]) for entry in ordered]
    except (LookupError, TypeError, ValueError):
        raise InferqError("The server's reply lacks an input's vector or score.", "engine_error") from None
    if any(output.ndim != 1 for output in outputs):
        raise InferqError("The server gives a vector for each token. Start it with a way to pool them.", "engine_error")
    return outputs
