"""Work that is already an OpenAI batch file."""

import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path

from inferq.batch.order import Order
from inferq.batch.records import objects
from inferq.batch.work import Failures, Keys, Request
from inferq_shared.errors import InferqError
from inferq_shared.jobs import Json
from inferq_shared.requests import ENDPOINT_KINDS


def is_request_file(order: Order) -> bool:
    if (
        order.prompt
        or order.source.is_dir()
        or order.source.suffix.lower() in (".csv", ".tsv", ".xlsx", ".xls", ".ods")
    ):
        return False
    try:
        return any({"custom_id", "body"} & record.keys() for *_, record in itertools.islice(_objects(order), 1))
    except InferqError:
        # The reader for its suffix says what is wrong with it.
        return False


class RequestFile:
    writes_folder = False

    def __init__(self, order: Order) -> None:
        if any((order.system, order.schema, order.choices, order.models, order.fields, order.low_detail, order.sheet)):
            raise InferqError(f"{order.source} is an OpenAI batch file: its lines name their own models and options.")
        if order.output.suffix.lower() in (".csv", ".tsv", ".xlsx"):
            raise InferqError("The results of an OpenAI batch file are JSON Lines. Name a .jsonl file as the output.")
        self._order = order
        self.settings: Json = {}
        urls = (str(record.get("url")) for *_, record in _objects(order))
        self.endpoint = next((url for url in urls if url in ENDPOINT_KINDS), "/v1/chat/completions")
        # A gateway sees one part of a long file at a time, and so could not find these before any line runs.
        first_seen: dict[str, int] = {}
        for number, _, record in _objects(order):
            if not isinstance(custom_id := record.get("custom_id"), str) or not custom_id:
                raise InferqError(f"{order.source}: Line {number} needs a custom_id. For plain records, add --prompt.")
            if (first := first_seen.setdefault(custom_id, number)) != number:
                raise InferqError(f"{order.source}: Line {number} repeats the custom_id {custom_id!r} of line {first}.")

    def requests(self) -> Iterator[Request]:
        keys = Keys()
        for _, text, record in itertools.islice(_objects(self._order), self._order.limit):
            yield Request(keys.next(text), record["custom_id"], text.encode)

    def write(self, path: Path, record_of: Callable[[Request], bytes]) -> Failures:
        failures = Failures()
        with path.open("wb") as file:
            for request in self.requests():
                file.write(record := record_of(request))
                if error := json.loads(record)["error"]:
                    failures.add(request, error["message"])
        return failures


def _objects(order: Order) -> Iterator[tuple[int, str, Json]]:
    return objects(order.source, order.encoding)
