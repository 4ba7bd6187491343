"""Reads a batch's input file. A line with no usable `custom_id` fails the batch; any other bad line fails alone."""

import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from inferq_api.translation import errors_in_own_terms, translate
from inferq_shared import jsontext
from inferq_shared.errors import InferqError
from inferq_shared.limits import MAX_BATCH_LINES, MAX_REQUEST_BYTES, too_large
from inferq_shared.protocol.custom_ids import CustomIds
from inferq_shared.protocol.jobs import Json, Kind
from inferq_shared.protocol.kind import parse_body
from inferq_shared.protocol.kinds import ENDPOINTS, RESPONSES_ENDPOINT, endpoint_named
from inferq_shared.protocol.responses.request import ResponseRequest, prompt_of_response
from inferq_shared.store.batches import Batch
from inferq_shared.store.database import Database
from inferq_shared.store.transitions import Line, width_for

_MAX_REPORTED_ERRORS = 100
_KEY_BLOCK_BYTES = 48
_EXPECTED = "Expected one JSON object a line, with custom_id, method, url and body, and then LF or CRLF."


def split_lines(chunks: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank, with their numbers. Only LF ends a line: U+2028 and its kin are text."""
    number = 0
    pieces: list[bytes] = []
    for chunk in chunks:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            line, pieces, number = b"".join([*pieces, end]), [], number + 1
            if not _blank(line):
                yield number, line
        pieces.append(rest)
        if sum(map(len, pieces)) > MAX_REQUEST_BYTES:
            break
    if not _blank(line := b"".join(pieces)):
        yield number + 1, line


class Scan:
    """The first pass over a file: what is wrong with it, or else each line's place in prompt order."""

    def __init__(self, endpoint: str) -> None:
        self.errors: list[Json] = []
        self._prompt_of = prompt_of_response if endpoint == RESPONSES_ENDPOINT else ENDPOINTS[endpoint].prompt_of
        self._custom_ids = CustomIds()
        self._keys: list[bytes] = []

    def add(self, lines: Iterable[tuple[int, bytes]]) -> bool:
        """False once there is no point in reading on."""
        for number, text in lines:
            try:
                record = _parse_record(text, number, len(self._keys))
                self._custom_ids.add(record, number)
                self._keys.append(_prompt_key(record.get("body"), self._prompt_of))
            except InferqError as error:
                self.errors.append({"code": error.code, "message": error.message, "param": error.param, "line": number})
                if error.code == "too_large" or len(self.errors) == _MAX_REPORTED_ERRORS:
                    return False
        return True

    def finish(self) -> list[int]:
        """Each line's rank."""
        keys, self._keys, self._custom_ids = self._keys, [], CustomIds()
        if not keys and not self.errors:
            self.errors.append({"code": "empty_file", "message": "The file is empty.", "param": None, "line": 1})
        ranks = [0] * len(keys)
        for rank, index in enumerate(sorted(range(len(keys)), key=keys.__getitem__)):
            ranks[index] = rank
        return ranks


class LineReader:
    """The second pass, over a file whose scan found no errors."""

    def __init__(self, database: Database, batch: Batch, choose_model: Callable[[Kind, str | None], str]) -> None:
        self._database = database
        self._owner = batch.owner
        self._endpoint = batch.endpoint
        self._kind = ENDPOINTS[batch.endpoint]
        self._choose_model = choose_model

    def read(self, text: bytes, rank: int) -> tuple[int, Line]:
        """The line, after its size: one that continues a response is larger than its text."""
        record = jsontext.parse(text)
        line = Line(record["custom_id"], rank, self._kind.name)
        try:
            if self._endpoint == RESPONSES_ENDPOINT:
                return self._with_response(line, self._body(record))
            return len(text), self._with_request(line, self._body(record), len(text))
        except InferqError as error:
            # An outage is not the line's fault.
            if error.code == "unavailable":
                raise
            return len(text), replace(line, error=error.to_json())

    def _body(self, record: Json) -> Json:
        jsontext.require_storable(record)
        if str(record.get("method", "POST")).upper() != "POST":
            raise InferqError("method: expected POST", param="method")
        if endpoint_named(record.get("url", self._endpoint)) != self._endpoint:
            raise InferqError(f"url: expected {self._endpoint}, the batch's endpoint", param="url")
        if not isinstance(body := record.get("body"), dict):
            raise InferqError("body: expected a JSON object that holds the request", param="body")
        return body

    def _with_request(self, line: Line, body: Json, size: int) -> Line:
        name = self._kind.validate(request := self._kind.parse(body))
        model = self._choose_model(name, request.model)
        return replace(line, kind=name, model=model, request=body, width=width_for(self._kind.width(request), size))

    def _with_response(self, line: Line, body: Json) -> tuple[int, Line]:
        if (request := parse_body(ResponseRequest, body)).webhook_url:
            raise InferqError("webhook_url: give it to the batch, and not to a line", param="webhook_url")
        chat, record = translate(self._database, self._owner, request)
        size = len(jsontext.dump([chat, record]))
        with errors_in_own_terms():
            return size, self._with_request(replace(line, response=record), chat, size)


def _blank(line: bytes) -> bool:
    return not line.removeprefix(b"\xef\xbb\xbf").strip()


def _parse_record(text: bytes, number: int, earlier_lines: int) -> Json:
    try:
        if earlier_lines == MAX_BATCH_LINES:
            raise InferqError(f"A batch holds at most {MAX_BATCH_LINES:,} lines. Split the file.", "too_large")
        if len(text) > MAX_REQUEST_BYTES:
            raise too_large("line", MAX_REQUEST_BYTES)
        jsontext.require_parsable(text)
        if not isinstance(record := jsontext.parse(text), dict):
            raise InferqError("It is not a JSON object.", "invalid_line")
    except InferqError as error:
        hint = "" if error.code == "too_large" else f" {_EXPECTED}"
        raise InferqError(f"Line {number}: {error}{hint}", error.code) from None
    return record


def _prompt_key(body: Any, prompt_of: Callable[[Json], Any]) -> bytes:
    """Sorting by this puts prompts with a common start side by side, in a twelfth of the prompts' memory."""
    prompt = prompt_of(body) if isinstance(body, dict) else None
    text = repr(prompt).encode()
    blocks = range(0, len(text), _KEY_BLOCK_BYTES)
    return array("I", [zlib.crc32(text[start : start + _KEY_BLOCK_BYTES]) for start in blocks]).tobytes()
