"""A chat job as a response object."""

from typing import NamedTuple

from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Job, Json, Status
from inferq_shared.protocol.kinds import CHAT
from inferq_shared.protocol.responses.chat import in_own_terms
from inferq_shared.protocol.responses.ids import response_id_of

_STATUSES: dict[Status, str] = {"running": "in_progress", "succeeded": "completed"}


class ResponseRecord(NamedTuple):
    """What is kept of a request for a response, beside its chat job."""

    # The fields that the response repeats.
    options: Json
    # The whole conversation's items. None if the response is not to be stored.
    input: list[Json] | None


def response_status(status: Status, result: Json | None) -> str:
    if result and result["choices"][0]["finish_reason"] not in ("stop", "tool_calls"):
        return "incomplete"
    return _STATUSES.get(status, status)


def opening_json(job: Job, options: Json, status: str) -> Json:
    """The response as it was before it had any output."""
    return {
        "id": response_id_of(job.id),
        "object": "response",
        "created_at": int(job.created_at),
        "completed_at": None,
        "status": status,
        "model": job.model,
        "output": [],
        "error": None,
        "incomplete_details": None,
        "usage": None,
        **options,
    }


def response_json(job: Job, options: Json, output: list[Json]) -> Json:
    status = response_status(job.status, job.result)
    response: Json = {**opening_json(job, options, status), "output": output}
    if job.error:
        response["error"] = _error_json(in_own_terms(job.failure()))
    if not job.result:
        return response
    if status == "completed":
        response["completed_at"] = int(job.finished_at or 0)
    else:
        at_limit = job.result["choices"][0]["finish_reason"] == "length"
        response["incomplete_details"] = {"reason": "max_output_tokens" if at_limit else "content_filter"}
    response["usage"] = CHAT.usage(job.result).to_batch_json()
    # OpenAI charges for these apart. The field is required.
    response["usage"]["input_tokens_details"]["cache_write_tokens"] = 0
    return response | {name: True for name in ("cached", "truncated") if job.result.get(name)}


def _error_json(error: InferqError) -> Json:
    """The openai package lists the codes that a response's error may have."""
    shared = error.code in ("invalid_image", "invalid_image_url")
    return error.to_json() | {
        "code": error.code if shared else "server_error" if error.status >= 500 else "invalid_prompt"
    }
