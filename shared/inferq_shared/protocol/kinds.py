"""The table of job kinds. Code that would switch on a job's kind asks its entry."""

from typing import Any

from inferq_shared.errors import InferqError
from inferq_shared.protocol.embedding.kinds import EmbeddingKind, RerankKind
from inferq_shared.protocol.image.kind import ImageKind
from inferq_shared.protocol.jobs import Kind
from inferq_shared.protocol.kind import JobKind
from inferq_shared.protocol.text.kinds import ChatKind, CompletionKind, TextKind, VisionKind

CHAT, VISION, COMPLETION, IMAGE = ChatKind(), VisionKind(), CompletionKind(), ImageKind()
EMBEDDING, RERANK = EmbeddingKind(), RerankKind()
KINDS: dict[Kind, JobKind[Any]] = {kind.name: kind for kind in (CHAT, VISION, COMPLETION, IMAGE, EMBEDDING, RERANK)}
# Of kinds that share an endpoint, the first takes its requests, and its `validate` tells them apart.
ENDPOINTS = {kind.endpoint: next(k for k in KINDS.values() if k.endpoint == kind.endpoint) for kind in KINDS.values()}
# The gateway translates its requests into chats.
RESPONSES_ENDPOINT = "/v1/responses"
ENDPOINTS[RESPONSES_ENDPOINT] = CHAT


def endpoint_named(url: Any) -> str | None:
    """The endpoint that a batch or one of its lines names. Azure leaves out /v1."""
    return next((endpoint for endpoint in ENDPOINTS if url in (endpoint, endpoint.removeprefix("/v1"))), None)


def kind_named(name: Kind) -> JobKind[Any]:
    """For a name that no type checker or request model has seen."""
    if name not in KINDS:
        raise InferqError(f"kind: expected one of {', '.join(KINDS)}", param="kind")
    return KINDS[name]


def text_kind(name: Kind) -> TextKind[Any]:
    kind = KINDS[name]
    assert isinstance(kind, TextKind)
    return kind
