"""An input that is already an OpenAI batch file."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path

from inferq_shared.errors import InferqError
from inferq_shared.protocol.custom_ids import CustomIds
from inferq_shared.protocol.jobs import Json
from inferq_shared.protocol.kinds import CHAT, endpoint_named
from inferq_shared.tables.formats.records import objects
from inferq_shared.tables.options import BatchOptions
from inferq_shared.tables.source import Failures, LineKeys, RecordOf, SourceLine

_TABLES = (".csv", ".tsv", ".xlsx", ".xls", ".ods", ".parquet")


def is_request_file(options: BatchOptions) -> bool:
    if options.prompt or options.source.is_dir() or options.input_suffix in _TABLES:
        return False
    try:
        return any({"custom_id", "body"} & record.keys() for *_, record in itertools.islice(_objects(options), 1))
    except InferqError:
        # The reader for its suffix says what is wrong with it.
        return False


class RequestFile:
    writes_folder = False

    def __init__(self, options: BatchOptions) -> None:
        if any(
            (
                options.system,
                options.schema,
                options.choices,
                options.models,
                options.fields,
                options.low_detail,
                options.sheet,
                options.image_column,
                options.keep_cut_off,
                options.truncate,
                options.embed,
                options.confidence,
                options.calibrate,
                options.gold,
            )
        ):
            raise InferqError(f"{options.source} is an OpenAI batch file: its lines name their own models and options.")
        if options.output_suffix in _TABLES:
            raise InferqError("The results of an OpenAI batch file are JSON Lines. Name a .jsonl file as the output.")
        self._options = options
        self.settings: Json = {}
        urls = (record.get("url") for *_, record in _objects(options))
        self.endpoint = next(filter(None, map(endpoint_named, urls)), CHAT.endpoint)
        # A gateway sees one part of a long file at a time, and so could not find these before any line runs.
        custom_ids = CustomIds()
        for number, _, record in _objects(options):
            try:
                custom_ids.add(record, number)
            except InferqError as error:
                hint = "" if "custom_id" in record else " For plain records, add --prompt."
                raise InferqError(f"{options.source}: {error}{hint}", error.code) from None

    def requests(self) -> Iterator[SourceLine]:
        keys = LineKeys()
        for _, text, record in itertools.islice(_objects(self._options), self._options.limit):
            yield SourceLine(keys.next(text), record["custom_id"], text.encode)

    def previews(self) -> Iterator[Json]:
        for *_, record in itertools.islice(_objects(self._options), self._options.limit):
            body = record["body"] if isinstance(record.get("body"), dict) else {}
            given = body.get("messages")
            prompt = body.get("prompt", body.get("input", body.get("query")))
            messages = given if isinstance(given, list) else [{"role": "user", "content": prompt}]
            yield {
                "row": record["custom_id"],
                "picture": None,
                "messages": [m for m in messages if isinstance(m, dict)],
            }

    def write(self, path: Path, record_of: RecordOf) -> Failures:
        failures = Failures()
        with path.open("wb") as file:
            for request in self.requests():
                file.write(record := record_of(request))
                if error := json.loads(record)["error"]:
                    failures.add(request, error["message"])
        return failures


def _objects(options: BatchOptions) -> Iterator[tuple[int, str, Json]]:
    return objects(options.source, options.encoding)
