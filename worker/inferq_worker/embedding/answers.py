"""A job's vectors or scores as they arrive, and then its result."""

import numpy as np

from inferq_shared.errors import InferqError
from inferq_shared.protocol.embedding.requests import EmbeddingRequest
from inferq_shared.protocol.embedding.vectors import Vectors, to_base64
from inferq_shared.protocol.jobs import Job, Json
from inferq_shared.protocol.kinds import EMBEDDING, RERANK
from inferq_worker.embedding.defaults import Request


class Answers:
    def __init__(self, request: Request, normalizes: bool) -> None:
        self.request = request
        self.tokens = 0
        self._normalizes = normalizes
        self.count = len(request.inputs if isinstance(request, EmbeddingRequest) else request.documents)
        self._entries: dict[int, Json] = {}
        self._truncated: set[int] = set()

    @property
    def complete(self) -> bool:
        return len(self._entries) == self.count

    def has(self, index: int) -> bool:
        return index in self._entries

    def add(self, index: int, output: Vectors) -> None:
        if not np.isfinite(output).all():
            raise InferqError('The model gave numbers that are not finite. Try dtype = "float32".', "engine_error")
        if not isinstance(self.request, EmbeddingRequest):
            self._entries[index] = {"relevance_score": float(output[0])}
            return
        require_dimensions(self.request, len(output))
        vector = output[: self.request.dimensions]
        if self._normalizes:
            vector = vector / max(np.linalg.norm(vector), np.float32(1e-12))
        self._entries[index] = {"embedding": to_base64(vector)}

    def mark_truncated(self, index: int) -> None:
        self._truncated.add(index)

    def refuse_as_too_long(self, index: int, detail: str) -> None:
        """Raises InferqError, unless the request takes partial results."""
        request = self.request
        embeds = isinstance(request, EmbeddingRequest)
        param = f"{'input' if embeds else 'documents'}[{index}]"
        if isinstance(request, EmbeddingRequest) and request.partial_results:
            error = InferqError(f"The input is too long. {detail}", "context_length_exceeded", param)
            self._entries[index] = {"embedding": None, "error": error.to_json()}
            return
        subject = param if embeds else f"{param}, with the query,"
        message = (
            f"{subject} is too long for the model's maximum context length. {detail} `truncate: true` shortens it."
        )
        raise InferqError(message, "context_length_exceeded", param)

    def result(self, job: Job) -> Json:
        entries = (self._entries[n] | ({"truncated": True} if n in self._truncated else {}) for n in range(self.count))
        if isinstance(self.request, EmbeddingRequest):
            return EMBEDDING.result(job, self.request.encoding_format, entries, self.tokens)
        return RERANK.result(job, self.request, entries, self.tokens)


def require_dimensions(request: EmbeddingRequest, dimensions: int) -> None:
    if (request.dimensions or 0) > dimensions:
        raise InferqError(f"dimensions: this model's vectors have {dimensions:,}", param="dimensions")
