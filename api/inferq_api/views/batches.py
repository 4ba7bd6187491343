"""A batch and its results in OpenAI's shapes."""

import time
from collections.abc import Collection, Iterator
from dataclasses import replace

from sqlalchemy import Connection

from inferq_api.catalog import Catalog
from inferq_api.views.jobs import for_sending
from inferq_api.views.pieces import in_pieces
from inferq_api.views.responses import read_response
from inferq_shared import jsontext
from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Job, Json, Status
from inferq_shared.protocol.kinds import RESPONSES_ENDPOINT
from inferq_shared.protocol.responses.chat import in_own_terms
from inferq_shared.store import batches, jobs, queues
from inferq_shared.store.database import Database
from inferq_shared.store.paging import Page

_LINES_A_PAGE = 500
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


def batch_to_json(batch: batches.Batch, waiting: Json | None = None) -> Json:
    return {
        "object": "batch",
        **{name: getattr(batch, name) for name in _AS_STORED},
        "created_at": int(batch.created_at),
        **{f"{status}_at": at and int(at) for status, at in batch.entered_at.items()},
        "expires_at": None,
        "expired_at": None,
        "errors": batch.errors and {"object": "list", "data": batch.errors},
        "request_counts": {"total": batch.total, "completed": batch.succeeded, "failed": batch.failed},
        "progress": _progress(batch),
        "waiting": waiting,
        "usage": batch.usage.to_batch_json(),
    }


def result_lines(database: Database, batch: batches.Batch, statuses: Collection[Status]) -> Iterator[bytes]:
    """JSON Lines in input order, many lines a piece."""
    after, more = None, True
    while more:
        found, more = database.read(jobs.page, Page(_LINES_A_PAGE, after, ascending=True), batch_id=batch.id)
        wanted = jobs.with_results(database, (job for job in found if job.status in statuses))
        if batch.endpoint == RESPONSES_ENDPOINT:
            wanted = _as_responses(database, wanted)
        yield from in_pieces(jsontext.dump(_to_record(job)) + b"\n" for job in wanted)
        after = found[-1].id if found else None


def why_waiting(connection: Connection, batch: batches.Batch, catalog: Catalog) -> Json | None:
    """The reason of the first of its models that cannot run."""
    for model in queues.waiting_models(connection) if batch.status == "in_progress" else ():
        if (waiting := catalog.why_waiting(model)) and queues.next_lines(
            connection, model, batch.owner, batch.id, 0, 1
        ):
            return waiting
    return None


def _progress(batch: batches.Batch) -> Json | None:
    done = batch.succeeded + batch.failed + batch.cancelled
    if batch.status != "in_progress" or not batch.succeeded:
        return None
    rate = batch.succeeded / max(time.time() - (batch.entered_at["in_progress"] or 0), 1e-3)
    return {"lines_per_second": round(rate, 3), "seconds_left": round((batch.total - done) / rate)}


def _as_responses(database: Database, found: Iterator[Job]) -> Iterator[Job]:
    """A job that has been deleted meanwhile is left out."""
    for job in found:
        try:
            if job.result:
                job = replace(job, result=database.read(read_response, job))
            elif job.error and job.attempts:
                # Only a worker's error is about the chat request.
                job = replace(job, error=in_own_terms(job.failure()).to_json())
        except InferqError as error:
            if error.code != "not_found":
                raise
        else:
            yield job


def _to_record(job: Job) -> Json:
    response, error = None, job.error
    if job.status == "cancelled":
        error = InferqError("This line was cancelled before it finished.", "batch_cancelled").to_json()
    elif error:
        response = {"status_code": InferqError.from_json(error).status, "request_id": job.id, "body": {"error": error}}
    else:
        response = {"status_code": 200, "request_id": job.id, "body": for_sending(job).result}
    return {"id": job.id, "custom_id": job.custom_id, "response": response, "error": error}
