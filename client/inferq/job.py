"""A job and its events, as a caller sees them."""

import base64
from dataclasses import dataclass, fields
from typing import Literal, Self

import numpy as np

from inferq_shared.errors import InferqError
from inferq_shared.protocol import jobs
from inferq_shared.protocol.embedding import vectors
from inferq_shared.protocol.embedding.vectors import Vectors
from inferq_shared.protocol.jobs import Json
from inferq_shared.protocol.kinds import EMBEDDING, kind_named


@dataclass(frozen=True)
class Job(jobs.Job):
    """A job as it was when it was read."""

    # While queued, its place from 1.
    position: int | None
    # While queued, why it cannot run: `reason`, `model` and `message`. None if it only waits its turn.
    waiting: Json | None

    @classmethod
    def from_json(cls, data: Json) -> Self:
        known: Json = {field.name: data.get(field.name) for field in fields(cls)}
        # The gateway keeps this to itself.
        known.update(owner=jobs.DEFAULT_OWNER)
        return cls(**known)

    @classmethod
    def refused(cls, error: InferqError) -> Self:
        """Stands in for a job that the gateway does not have. Its id is empty."""
        blank = {"id": "", "kind": "chat", "model": "", "priority": 0, "attempts": 0, "created_at": 0}
        return cls.from_json(blank | {"status": "failed", "error": error.to_json()})

    def to_json(self, position: int | None = None, waiting: Json | None = None) -> Json:
        return super().to_json(position or self.position, waiting or self.waiting)

    def response(self) -> Json:
        """The OpenAI response. Raises InferqError unless the job has succeeded."""
        if self.result is not None:
            return self.result
        if self.ended:
            raise self.failure()
        raise InferqError(f"{self.id} is {self.status}. Wait for it first.", "conflict")

    @property
    def text(self) -> str:
        """The first choice's text. Raises as `response` does."""
        if (text := kind_named(self.kind).text(self.response())) is None:
            raise InferqError(f"{self.id} has no text: its kind is {self.kind}.")
        return text

    @property
    def pngs(self) -> list[bytes]:
        """An image job's files. Raises as `response` does."""
        images = self.response().get("data", ())
        if not images or "b64_json" not in images[0]:
            raise InferqError(f"{self.id} holds no images: it is of another kind, or it asked for URLs.")
        return [base64.b64decode(image["b64_json"]) for image in images]

    @property
    def embeddings(self) -> Vectors:
        """An embedding job's vectors, a row for each input. Raises as `response` does, or with an input's own error."""
        response = self.response()
        if self.kind != EMBEDDING.name:
            raise InferqError(f"{self.id} has no embeddings: its kind is {self.kind}.")
        if error := next((entry["error"] for entry in response["data"] if "error" in entry), None):
            raise InferqError.from_json(error)
        return np.stack([vectors.from_json(entry["embedding"]) for entry in response["data"]])


@dataclass(frozen=True)
class Event:
    # After `restart` the answer begins again, and may differ: discard every delta before it.
    name: Literal["status", "delta", "progress", "restart", "done"]
    data: Json
    # The first choice's text up to and including this event. A restart empties it.
    text: str

    @property
    def content(self) -> str:
        """What this event adds to `text`."""
        return "" if self.data.get("index") else self.data.get("content", "")

    @property
    def job(self) -> Job | None:
        """The ended job, in the last event."""
        return Job.from_json(self.data) if self.name == "done" else None
