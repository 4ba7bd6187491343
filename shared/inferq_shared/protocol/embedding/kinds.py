"""Embeddings, and reranking."""

from collections.abc import Iterable
from typing import Any, TypeVar

from inferq_shared.errors import InferqError
from inferq_shared.protocol.embedding import vectors
from inferq_shared.protocol.embedding.requests import EmbeddingRequest, PoolingRequest, RerankRequest, as_inputs
from inferq_shared.protocol.jobs import Job, Json, Kind
from inferq_shared.protocol.kind import Content, JobKind
from inferq_shared.protocol.usage import Usage

R = TypeVar("R", bound=PoolingRequest)
# The kinds whose model reads each input once, and pools what it has read into a vector or a score.
POOLING_KINDS: tuple[Kind, ...] = ("embedding", "rerank")


class PoolingKind(JobKind[R]):
    # The most inputs of 4,096 dimensions, in base64.
    max_result_bytes = 48 * 2**20
    event = "progress"
    depends_on_weights = True

    def usage(self, result: Json) -> Usage:
        return Usage(result["usage"]["prompt_tokens"])

    def envelope(self, job: Job, tokens: int) -> Json:
        return {"id": job.id, "model": job.model, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}


class EmbeddingKind(PoolingKind[EmbeddingRequest]):
    name = "embedding"
    endpoint = "/v1/embeddings"
    request_type = EmbeddingRequest
    example = {"input": "What is a job queue?", "dimensions": 8}

    def width(self, request: EmbeddingRequest) -> int:
        return len(request.inputs)

    def request_for(self, prompt: Content) -> Json:
        return {"input": prompt}

    def prompt_of(self, request: Json) -> Any:
        return request.get("input")

    def preview(self, request: Json) -> str:
        first = as_inputs(request["input"])[0]
        return first if isinstance(first, str) else ""

    def result(self, job: Job, encoding_format: str, entries: Iterable[Json], tokens: int) -> Json:
        """Each entry's `embedding` is in base64, a third of the size of its decimals, whichever was asked for."""
        data = [{"object": "embedding", "index": index, **entry} for index, entry in enumerate(entries)]
        return {"object": "list", **self.envelope(job, tokens), "encoding_format": encoding_format, "data": data}

    def for_sending(self, result: Json) -> Json:
        if result["encoding_format"] == "base64":
            return result
        return {**result, "data": (_in_decimals(entry) for entry in result["data"])}


class RerankKind(PoolingKind[RerankRequest]):
    name = "rerank"
    endpoint = "/v1/rerank"
    request_type = RerankRequest
    example = {"query": "What is a job queue?", "documents": ["Paris is in France.", "Work waits in it for a worker."]}

    def width(self, request: RerankRequest) -> int:
        return len(request.documents)

    def request_for(self, prompt: Content) -> Json:
        if not isinstance(prompt, str):
            raise InferqError("The prompt of rerank jobs is the query, or a request body.", param="prompt")
        return {"query": prompt}

    def prompt_of(self, request: Json) -> Any:
        return request.get("query")

    def preview(self, request: Json) -> str:
        return str(request["query"])

    def result(self, job: Job, request: RerankRequest, entries: Iterable[Json], tokens: int) -> Json:
        """Each entry has its document's `relevance_score`. Equal scores keep their documents' order."""
        results: list[Json] = [
            {"index": index, **entry} | ({"document": {"text": text}} if request.return_documents else {})
            for index, (entry, text) in enumerate(zip(entries, request.documents, strict=True))
        ]
        results.sort(key=lambda entry: -entry["relevance_score"])
        return {**self.envelope(job, tokens), "results": results[: request.top_n or None]}


def _in_decimals(entry: Json) -> Json:
    stored = entry["embedding"]
    return {**entry, "embedding": stored and vectors.to_decimals(vectors.from_json(stored))}
