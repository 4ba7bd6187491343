"""A request for a response as a chat job's request, with what it refers to read from the database."""

from collections.abc import Iterator
from contextlib import contextmanager

from inferq_api.views.responses import read_response
from inferq_shared import jsontext
from inferq_shared.errors import InferqError
from inferq_shared.limits import MAX_MESSAGES, MAX_REQUEST_BYTES, too_large
from inferq_shared.protocol.jobs import Job, Json
from inferq_shared.protocol.responses.chat import chat_request, in_own_terms
from inferq_shared.protocol.responses.ids import response_id_in
from inferq_shared.protocol.responses.items import Reference, item_to_json, with_unique_ids
from inferq_shared.protocol.responses.request import ResponseRequest
from inferq_shared.protocol.responses.response import ResponseRecord
from inferq_shared.store import responses
from inferq_shared.store.database import Database

# Each costs a few reads of the database.
_MAX_REFERRED_RESPONSES = 1000


def translate(database: Database, owner: str, request: ResponseRequest) -> tuple[Json, ResponseRecord]:
    history = _History(database, owner)
    items = history.conversation(request.previous_response_id) if request.previous_response_id else []
    items += [history.item(item.id) if isinstance(item, Reference) else item_to_json(item) for item in request.input]
    if len(items) > MAX_MESSAGES:
        raise InferqError(f"A conversation holds at most {MAX_MESSAGES:,} items.", "too_large", "input")
    # A conversation has the limits of one request, however many it came in.
    if len(text := jsontext.dump(items)) > MAX_REQUEST_BYTES:
        raise too_large("conversation", MAX_REQUEST_BYTES)
    jsontext.require_parsable(text)
    record = ResponseRecord(request.options(), with_unique_ids(items) if request.store else None)
    return chat_request(request, items), record


@contextmanager
def errors_in_own_terms() -> Iterator[None]:
    try:
        yield
    except InferqError as error:
        raise in_own_terms(error) from None


class _History:
    """One key's stored responses, of which a request may read only so much."""

    def __init__(self, database: Database, owner: str) -> None:
        self._database = database
        self._owner = owner
        self._referred: set[str] = set()
        self._items: dict[str, Json] = {}
        self._bytes = 0

    def conversation(self, response_id: str) -> list[Json]:
        try:
            job = self._database.read(responses.get_job, response_id, self._owner)
            if not job.ended:
                raise InferqError("previous_response_id: that response has not ended", param="previous_response_id")
            return self._database.read(responses.input_items, job.id) + self._output(job)
        except InferqError as error:
            if error.code != "not_found":
                raise
            raise InferqError(error.message, "previous_response_not_found", "previous_response_id") from None

    def item(self, item_id: str) -> Json:
        if (response_id := response_id_in(item_id)) not in self._referred:
            self._read_items(response_id)
        if item_id not in self._items:
            raise InferqError(f"No stored response has the output item {item_id!r}.", "not_found", "input")
        # Counted each time, since one large item may be named again and again.
        self._count(self._items[item_id])
        return self._items[item_id]

    def _read_items(self, response_id: str) -> None:
        self._referred.add(response_id)
        if len(self._referred) > _MAX_REFERRED_RESPONSES:
            raise InferqError(
                f"input may refer to at most {_MAX_REFERRED_RESPONSES:,} responses.", "too_large", "input"
            )
        try:
            output = self._output(self._database.read(responses.get_job, response_id, self._owner))
        except InferqError as error:
            if error.code != "not_found":
                raise
        else:
            self._count(output)
            self._items |= {item["id"]: item for item in output}

    def _output(self, job: Job) -> list[Json]:
        """Without log probabilities, which would soon fill a conversation's limit."""
        output: list[Json] = self._database.read(read_response, job)["output"]
        for item in output:
            if item["type"] == "message":
                item["content"] = [part | {"logprobs": []} for part in item["content"]]
        return output

    def _count(self, value: Json | list[Json]) -> None:
        self._bytes += len(jsontext.dump(value))
        # An item counts when it is read and when it is used.
        if self._bytes > 2 * MAX_REQUEST_BYTES:
            raise too_large("conversation", MAX_REQUEST_BYTES)
