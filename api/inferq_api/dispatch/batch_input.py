"""Reads a batch's input file. A line with no usable `custom_id` fails the batch; any other bad line fails alone."""

import zlib
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from inferq_api.catalog import Catalog
from inferq_shared import jsontext
from inferq_shared.errors import InferqError
from inferq_shared.jobs import Json
from inferq_shared.limits import MAX_BATCH_LINES, MAX_REQUEST_BYTES, too_large
from inferq_shared.requests import ENDPOINT_KINDS
from inferq_shared.store.batches import Line

_MAX_REPORTED_ERRORS = 100
_MAX_CUSTOM_ID_CHARS = 1024
_KEY_BLOCK_BYTES = 48


@dataclass
class Survey:
    """The first pass over a file: what is wrong with it, or else each line's place in prompt order."""

    errors: list[Json] = field(default_factory=list)
    ranks: list[int] = field(default_factory=list)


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


def survey(lines: Iterable[tuple[int, bytes]]) -> Survey:
    found = Survey()
    first_seen: dict[str, int] = {}
    keys: list[bytes] = []
    for number, text in lines:
        try:
            if len(keys) == MAX_BATCH_LINES:
                raise InferqError(f"A batch holds at most {MAX_BATCH_LINES:,} lines. Split the file.", "too_large")
            record = _parse_record(text)
            if (first := first_seen.setdefault(record["custom_id"], number)) != number:
                message = f"The custom_id {record['custom_id']!r} is already used on line {first}."
                raise InferqError(message, "duplicate_custom_id", "custom_id")
            keys.append(_prompt_key(record.get("body")))
        except InferqError as error:
            message = f"Line {number}: {error.message}"
            found.errors.append({"code": error.code, "message": message, "param": error.param, "line": number})
            if error.code == "too_large" or len(found.errors) == _MAX_REPORTED_ERRORS:
                break
    if not keys and not found.errors:
        found.errors.append({"code": "empty_file", "message": "The file is empty.", "param": None, "line": 1})
    found.ranks = [0] * len(keys)
    for rank, index in enumerate(sorted(range(len(keys)), key=keys.__getitem__)):
        found.ranks[index] = rank
    return found


def to_line(text: bytes, rank: int, endpoint: str, catalog: Catalog) -> Line:
    """The second pass, over a file whose survey found no errors."""
    record = jsontext.parse(text)
    try:
        jsontext.require_storable(record)
        if str(record.get("method", "POST")).upper() != "POST":
            raise InferqError("method: expected POST", param="method")
        if record.get("url", endpoint) != endpoint:
            raise InferqError(f"url: expected {endpoint}, the batch's endpoint", param="url")
        if not isinstance(body := record.get("body"), dict):
            raise InferqError("body: expected a JSON object that holds the request", param="body")
        kind, model = catalog.admit(ENDPOINT_KINDS[endpoint], body)
    except InferqError as error:
        return Line(record["custom_id"], rank, ENDPOINT_KINDS[endpoint], error=error.to_json())
    return Line(record["custom_id"], rank, kind, model, body)


def _blank(line: bytes) -> bool:
    return not line.removeprefix(b"\xef\xbb\xbf").strip()


def _parse_record(text: bytes) -> Json:
    if len(text) > MAX_REQUEST_BYTES:
        raise too_large("line", MAX_REQUEST_BYTES)
    expected = "Expected one JSON object a line, with custom_id, method, url and body, and then LF or CRLF."
    try:
        record = jsontext.parse(text)
    except InferqError as error:
        raise InferqError(f"{error} {expected}", error.code) from None
    if not isinstance(record, dict):
        raise InferqError(expected, "invalid_line")
    custom_id = record.get("custom_id")
    if not isinstance(custom_id, str) or not 0 < len(custom_id) <= _MAX_CUSTOM_ID_CHARS:
        message = f"Expected a custom_id: a string of 1 to {_MAX_CUSTOM_ID_CHARS} characters."
        raise InferqError(message, "invalid_custom_id", "custom_id")
    jsontext.require_storable(custom_id)
    return record


def _prompt_key(body: Any) -> bytes:
    """Sorting by this puts prompts with a common start side by side, in a twelfth of the prompts' memory."""
    prompt = body.get("messages") or body.get("prompt") if isinstance(body, dict) else None
    text = repr(prompt).encode()
    blocks = range(0, len(text), _KEY_BLOCK_BYTES)
    return array("I", [zlib.crc32(text[start : start + _KEY_BLOCK_BYTES]) for start in blocks]).tobytes()
