"""Checks the models before any work is sent."""

from inferq.connection import Connection, model_path
from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Kind
from inferq_shared.tables.options import BatchOptions

_NEEDS = {
    "image": "An output with no suffix is a folder of images, which needs an image model",
    "embedding": "--embed needs an embedding model",
    "vision": "Photos need a vision model",
    "chat": "A table of answers needs a text model (for images, name a folder as the output)",
}


def require_models(connection: Connection, options: BatchOptions, kind: Kind) -> None:
    """A model's kinds are unknown until it has been loaded, so such a model passes."""
    named = [[connection.call("GET", model_path(name))] for name in options.models]
    for candidates in named or [connection.call("GET", "/v1/models")["data"]]:
        fitting = [model for model in candidates if not model["kinds"] or kind in model["kinds"]]
        if not fitting:
            names = ", ".join(model["id"] for model in candidates)
            raise InferqError(f"{_NEEDS[kind]}. " + (f"These are not: {names}." if names else "No model is served."))
        # Otherwise a later part could go to a model that has loaded since, whose vectors do not compare.
        if kind == "embedding" and len(fitting) > 1 and not fitting[0]["kinds"]:
            raise InferqError(f"Name the embedder with --model: {fitting[0]['id']} has not loaded, and may be one.")
