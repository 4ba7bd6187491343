"""A stored job as a response, and its input items."""

from sqlalchemy import Connection

from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Job, Json
from inferq_shared.protocol.responses.output import Output
from inferq_shared.protocol.responses.response import response_json, response_status
from inferq_shared.store import outputs, responses
from inferq_shared.store.paging import Page


def read_response(connection: Connection, job: Job) -> Json:
    options = responses.options(connection, job.id)
    # The events, unlike the result, have the order in which text and calls came.
    deltas = outputs.events(connection, job)[1:] if job.ended else []
    complete = response_status(job.status, job.result) == "completed"
    return response_json(job, options, Output(job.id).collect(deltas, complete))


def input_page(connection: Connection, job: Job, page: Page) -> tuple[list[Json], bool]:
    """The page's items, and whether more follow."""
    items = responses.input_items(connection, job.id)[:: 1 if page.ascending else -1]
    if page.after:
        if page.after not in (ids := [item["id"] for item in items]):
            raise InferqError("after: this response has no such input item", param="after")
        items = items[ids.index(page.after) + 1 :]
    return items[: page.limit], len(items) > page.limit
