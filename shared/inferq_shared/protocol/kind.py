"""What the gateway, the store, the workers and the client need to know of a kind of job."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from pydantic import ValidationError

from inferq_shared.errors import InferqError
from inferq_shared.protocol.body import RequestBody
from inferq_shared.protocol.jobs import Job, Json, Kind
from inferq_shared.protocol.usage import Usage

R = TypeVar("R", bound=RequestBody)
# Text, an image file, or several of those as one message.
Content = str | Path | Sequence[str | Path]


def parse_body(request_type: type[R], body: Any) -> R:
    try:
        return request_type.model_validate(body)
    except ValidationError as error:
        raise InferqError.from_validation(error.errors()) from None


class JobKind(ABC, Generic[R]):
    name: ClassVar[Kind]
    # The OpenAI route, which is also a batch's endpoint.
    endpoint: ClassVar[str]
    request_type: type[R]
    # A job whose result would be larger fails.
    max_result_bytes: ClassVar[int]
    # The name of the events that a running job sends.
    event: ClassVar[str]
    # The default for a model's `slots`.
    slots: ClassVar[int] = 64
    # Whether only loading a model shows that it takes this kind.
    depends_on_weights: ClassVar[bool] = False
    # A request to try a model with.
    example: ClassVar[Json]

    def parse(self, body: Any) -> R:
        return parse_body(self.request_type, body)

    def validate(self, request: R) -> Kind:
        """The checks that parsing leaves out and that need no model. Returns the kind to store the job under."""
        return self.name

    def width(self, request: R) -> int:
        """How many of a model's slots the job can fill."""
        return 1

    def request_for(self, prompt: Content) -> Json:
        if not isinstance(prompt, str):
            raise InferqError(f"The prompt of {self.name} jobs is a string or a request body.", param="prompt")
        return {"prompt": prompt}

    def prompt_of(self, request: Json) -> Any:
        """The part of a request, valid or not, by which neighbouring jobs share work."""
        return request.get("prompt")

    @abstractmethod
    def preview(self, request: Json) -> str:
        """The text that stands for a valid request in a list of jobs."""

    def usage(self, result: Json) -> Usage:
        return Usage()

    def text(self, result: Json) -> str | None:
        """The answer as text, or None for a kind that makes none."""
        return None

    def replay(self, result: Json) -> list[Json]:
        """A result as events, for a job that sent none as it ran."""
        return []

    def reused(self, job: Job, result: Json) -> Json:
        """Another job's result as this one's."""
        return {**result, "id": job.id, "created": int(job.created_at), "model": job.model, "cached": True}

    def for_sending(self, result: Json) -> Json:
        """A result that is stored in a compact form, as it was asked for. It may hold generators in place of lists."""
        return result

    def with_base_url(self, result: Json, base_url: str) -> Json:
        """A worker stores paths. Only the gateway knows the address that the caller reached it by."""
        return result
