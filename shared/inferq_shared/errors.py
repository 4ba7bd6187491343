"""The one error type. It reaches users in OpenAI's shape, as a response or as a failed job's `error`."""

import signal
from collections.abc import Mapping, Sequence
from typing import Any, Self

# The HTTP status of each code. A code that is not listed is the caller's mistake: 400.
_STATUS = {
    "invalid_api_key": 401,
    "forbidden": 403,
    "not_found": 404,
    "model_not_found": 404,
    "method_not_allowed": 405,
    "request_timeout": 408,
    "conflict": 409,
    "idempotency_conflict": 409,
    "cancelled": 409,
    "too_large": 413,
    "invalid_answer": 422,
    "rate_limit_exceeded": 429,
    "internal_error": 500,
    "engine_error": 500,
    "worker_lost": 500,
    "model_load_failed": 503,
    "unavailable": 503,
    "timeout": 504,
}


class InferqError(Exception):
    def __init__(self, message: str, code: str = "invalid_request", param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.code = code
        self.param = param

    @property
    def status(self) -> int:
        return _STATUS.get(self.code, 400)

    def prefixed(self, text: str) -> Self:
        return type(self)(text + self.message, self.code, self.param)

    def to_json(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"message": self.message, "type": kind, "param": self.param, "code": self.code}

    @classmethod
    def from_json(cls, error: Mapping[str, Any]) -> Self:
        return cls(error["message"], error["code"], error["param"])

    @classmethod
    def from_validation(cls, problems: Sequence[Mapping[str, Any]]) -> Self:
        """Name the first of pydantic's complaints, and the field that it is about."""
        problem = problems[0]
        param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"]).lstrip(".")
        if problem["type"] == "extra_forbidden":
            return cls(f"{param}: this field is not supported", "unsupported_parameter", param)
        message = problem["msg"].removeprefix("Value error, ")
        return cls(f"{param}: {message}" if param else message, param=param or None)


def not_found(what: str, name: str) -> InferqError:
    return InferqError(f"There is no {what} {name!r}.", "not_found")


def key_conflict(earlier_id: str) -> InferqError:
    message = f"This Idempotency-Key was used for another request, which became {earlier_id}."
    return InferqError(message, "idempotency_conflict")


def wrong_kind(model: str, kind: str) -> InferqError:
    return InferqError(f"The model {model} does not take {kind} jobs.", "unsupported_kind", "model")


def prompt_too_long(detail: str, param: str | None = None) -> InferqError:
    """LiteLLM knows this error by "prompt is too long", and LangChain, in a stream, by the words after that."""
    message = f"The prompt is too long: it exceeds the context window. {detail}"
    return InferqError(message, "context_length_exceeded", param)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def describe_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed, as happens when memory runs out"
    return f"crashed: {signal.strsignal(-status)}" if status < 0 else f"ended with status {status}"


def reason_for(error: BaseException) -> str:
    """inferq's own errors are written for users. Any other needs its type."""
    return str(error) if isinstance(error, InferqError) else describe(error)
