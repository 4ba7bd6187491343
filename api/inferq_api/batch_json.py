"""A batch and its results in OpenAI's shapes."""

import time
from collections.abc import Collection, Iterator

from inferq_shared import jsontext
from inferq_shared.errors import InferqError
from inferq_shared.jobs import Job, Json, Status
from inferq_shared.requests import ENDPOINT_KINDS
from inferq_shared.store import batches, jobs
from inferq_shared.store.database import Database
from inferq_shared.store.paging import Page

_TIMES = ("created", "in_progress", "finalizing", "completed", "failed", "cancelling", "cancelled")
_AS_STORED = (
    "id",
    "status",
    "endpoint",
    "completion_window",
    "input_file_id",
    "output_file_id",
    "error_file_id",
    "metadata",
)


def batch_to_json(batch: batches.Batch) -> Json:
    row = batch._mapping
    return {
        "object": "batch",
        **{name: row[name] for name in _AS_STORED},
        **{f"{name}_at": row[f"{name}_at"] and int(row[f"{name}_at"]) for name in _TIMES},
        "expires_at": None,
        "expired_at": None,
        "errors": batch.errors and {"object": "list", "data": batch.errors},
        "request_counts": {"total": batch.total, "completed": batch.succeeded, "failed": batch.failed},
        "progress": _progress(batch),
        "usage": {
            "input_tokens": batch.input_tokens,
            "input_tokens_details": {"cached_tokens": batch.cached_tokens},
            "output_tokens": batch.output_tokens,
            "output_tokens_details": {"reasoning_tokens": batch.reasoning_tokens},
            "total_tokens": batch.input_tokens + batch.output_tokens,
        },
    }


def result_lines(database: Database, batch: batches.Batch, statuses: Collection[Status]) -> Iterator[bytes]:
    """JSON Lines in input order, many lines a piece."""
    # An image job's result can be many megabytes.
    size = 4 if ENDPOINT_KINDS[batch.endpoint] == "image" else 500
    after, more = None, True
    while more:
        found, more = database.read(jobs.page, Page(size, after, ascending=True), batch_id=batch.id)
        yield b"".join(jsontext.dump(_to_record(job)) + b"\n" for job in found if job.status in statuses)
        after = found[-1].id if found else None


def _progress(batch: batches.Batch) -> Json | None:
    done = batch.succeeded + batch.failed + batch.cancelled
    if batch.status != "in_progress" or not batch.succeeded:
        return None
    rate = batch.succeeded / max(time.time() - batch.in_progress_at, 1e-3)
    return {"lines_per_second": round(rate, 3), "seconds_left": round((batch.total - done) / rate)}


def _to_record(job: Job) -> Json:
    response, error = None, job.error
    if job.status == "cancelled":
        error = InferqError("This line was cancelled before it finished.", "batch_cancelled").to_json()
    elif error:
        response = {"status_code": InferqError.from_json(error).status, "request_id": job.id, "body": {"error": error}}
    else:
        response = {"status_code": 200, "request_id": job.id, "body": job.result}
    return {"id": job.id, "custom_id": job.custom_id, "response": response, "error": error}
