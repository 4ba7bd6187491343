"""What a job is, and how an attempt at one ends."""

from dataclasses import dataclass, field
from typing import Any, Literal

from inferq_shared.errors import InferqError

Json = dict[str, Any]
# Each has an entry in kinds.KINDS.
Kind = Literal["chat", "vision", "completion", "image", "embedding", "rerank"]
Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
UNFINISHED: tuple[Status, ...] = ("queued", "running")
ENDED_BATCH_STATUSES = ("completed", "failed", "cancelled")

# A smaller number runs sooner. Callers choose from 0 to 9, so that their jobs come before batch lines.
DEFAULT_PRIORITY = 5
LAST_PRIORITY = 9
BATCH_PRIORITY = 10
# The owner of what is made with INFERQ_API_KEY, or where there are no keys.
DEFAULT_OWNER = ""


@dataclass(frozen=True)
class Job:
    id: str
    kind: Kind
    model: str
    status: Status
    priority: int
    timeout_s: float | None
    metadata: Json | None
    batch_id: str | None
    custom_id: str | None
    attempts: int
    result: Json | None
    error: Json | None
    tokens_per_second: float | None
    created_at: float
    started_at: float | None
    finished_at: float | None
    webhook_url: str | None
    owner: str

    @property
    def ended(self) -> bool:
        return self.status not in UNFINISHED

    def failure(self) -> InferqError:
        """Why an ended job has no result."""
        return InferqError.from_json(self.error) if self.error else InferqError("The job was cancelled.", "cancelled")

    def to_json(self, position: int | None = None, waiting: Json | None = None) -> Json:
        shown = {name: value for name, value in vars(self).items() if name != "owner"}
        return {
            "object": "job",
            **shown,
            "position": position,
            "waiting": waiting,
            "cached": bool(self.result and self.result.get("cached")),
        }


@dataclass(frozen=True)
class Outcome:
    """The end of one attempt: a result, an error, or neither if the job is handed back to the queue."""

    job: Job
    result: Json | None = None
    error: Json | None = None
    tokens_per_second: float | None = None
    events: list[Json] = field(default_factory=list)
    images: list[bytes] = field(default_factory=list)
    answer_key: str | None = None
    first_token_s: float | None = None
