"""A vector for each row of a table. The table is read and written in parts, so its length does not matter."""

import json
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from inferq_shared import jsontext
from inferq_shared.errors import InferqError
from inferq_shared.protocol.embedding import vectors
from inferq_shared.protocol.jobs import Json
from inferq_shared.protocol.kinds import EMBEDDING
from inferq_shared.tables.formats import parquet, read_parts, records
from inferq_shared.tables.formats.typed import Columnar
from inferq_shared.tables.options import BatchOptions
from inferq_shared.tables.prompts import Prompts, header_names
from inferq_shared.tables.question import free_fields
from inferq_shared.tables.source import Failures, LineKeys, RecordOf, SourceLine
from inferq_shared.tables.table import Added, Table, new_columns

log = logging.getLogger(__name__)

_ROWS_A_PART = 4096
# A job for each row would cost the queue more than the row costs the model.
_ROWS_A_LINE, _CHARS_A_LINE = 64, 2**20
_NOT_TAKEN = ("system", "schema", "choices", "image_column", "keep_cut_off", "confidence", "calibrate", "gold")


class Part(NamedTuple):
    table: Table
    # None past --limit.
    prompts: Prompts | None


class Line(NamedTuple):
    request: SourceLine
    indexes: list[int]


class Embeddings:
    writes_folder = False
    kind = EMBEDDING.name
    endpoint = EMBEDDING.endpoint

    def __init__(self, options: BatchOptions) -> None:
        _require_fitting(options)
        self._options = options
        fixed = {"encoding_format": "base64", "partial_results": True}
        self._fields = free_fields(options.fields, "input", "truncate", *fixed) | fixed
        self.settings: Json = {"embed": True, "prompt": options.prompt, "models": options.models, **options.fields}
        self._fields |= {"model": options.models[0]} if options.models else {}
        self._fields |= {"truncate": True} if options.truncate else {}
        jsontext.require_storable(self.settings)
        self._marks_truncated = EMBEDDING.parse({**self._fields, "input": "?"}).truncates
        # The rows that are embedded.
        self.total = 0
        self._count_rows()

    def requests(self) -> Iterator[SourceLine]:
        keys = LineKeys()
        return (line.request for part in self._parts() for line in self._lines(part, keys))

    def previews(self) -> Iterator[Json]:
        for prompts in filter(None, (part.prompts for part in self._parts())):
            for index in prompts.indexes:
                message = {"role": "input", "content": prompts.prompt(index).text}
                yield {"row": prompts.name(index), "picture": None, "messages": [message]}

    def write(self, path: Path, record_of: RecordOf) -> Failures:
        failures, keys = Failures(), LineKeys()
        answered = ((part.table, self._answers(part, keys, record_of, failures)) for part in self._parts())
        if self._options.output_suffix == ".parquet":
            types = ["vector", *["bool"] * self._marks_truncated, "string"]
            parquet.write_parts(path, self._tables, answered, types)
            return failures
        with path.open("w", encoding="utf-8", newline="\n") as file:
            for table, added in answered:
                records.write_to(file, table.by_rows() if isinstance(table, Columnar) else table, added)
        return failures

    def _tables(self) -> Iterator[Table]:
        return read_parts(self._options, header_names(self._options), _ROWS_A_PART)

    def _parts(self) -> Iterator[Part]:
        left = self._options.limit
        for table in self._tables():
            prompts = None if left == 0 else Prompts(replace(self._options, limit=left), table)
            if prompts and left:
                left -= len(prompts.indexes)
            yield Part(table, prompts)

    def _count_rows(self) -> None:
        skipped: Counter[str] = Counter()
        for prompts in filter(None, (part.prompts for part in self._parts())):
            if prompts.has_pictures:
                raise InferqError("--embed reads text, and not pictures.")
            self.total += len(prompts.indexes)
            skipped.update(reason for _, reason in prompts.skipped())
        if not self.total:
            raise InferqError(f"There is nothing to embed: {' or '.join(skipped) or 'nothing is'} in every row.")
        for reason, count in skipped.items():
            log.warning(f"Skipping {count:,} of the rows, in which {reason}.")

    def _lines(self, part: Part, keys: LineKeys) -> Iterator[Line]:
        if not (prompts := part.prompts):
            return
        for texts in _groups(prompts):
            indexes, inputs = list(texts), list(texts.values())
            name = prompts.name(indexes[0])
            yield Line(SourceLine(keys.next(inputs), name, partial(self._line, name, prompts, texts)), indexes)

    def _line(self, name: str, prompts: Prompts, texts: dict[int, str]) -> bytes:
        for index in texts:
            prompts.require_readable(index)
        return jsontext.dump({"custom_id": name, "body": {**self._fields, "input": list(texts.values())}})

    def _answers(self, part: Part, keys: LineKeys, record_of: RecordOf, failures: Failures) -> Added:
        names = ["embedding", *["truncated"] * self._marks_truncated, "error"]
        added, blank = Added(new_columns(names, part.table.columns), {}), [None] * (len(names) - 1)
        if not (prompts := part.prompts):
            return added
        for request, indexes in self._lines(part, keys):
            record = json.loads(record_of(request))
            entries = [record] * len(indexes) if record["error"] else record["response"]["body"]["data"]
            for index, entry in zip(indexes, entries, strict=True):
                if error := entry.get("error"):
                    failures.add(request, message := _explained(error), prompts.name(index))
                    added.rows[index] = [*blank, message]
                else:
                    marks: list[Any] = [entry.get("truncated", False)] * self._marks_truncated
                    added.rows[index] = [vectors.from_json(entry["embedding"]), *marks, None]
        for index, reason in prompts.skipped():
            added.rows[index] = [*blank, f"Skipped: {reason}."]
        return added


def _require_fitting(options: BatchOptions) -> None:
    for name in _NOT_TAKEN:
        if getattr(options, name):
            raise InferqError(f"--embed takes no --{name.replace('_', '-')}.")
    if len(options.models) > 1:
        raise InferqError("--embed takes one --model.")
    if options.output_suffix not in (".parquet", ".jsonl"):
        raise InferqError("--embed writes Parquet or JSON Lines. Name a .parquet or .jsonl file as the output.")
    if options.output_suffix == ".parquet":
        parquet.require_library()


def _groups(prompts: Prompts) -> Iterator[dict[int, str]]:
    """Rows' texts, by index. A row that cannot be read goes alone, so that it fails alone."""
    group: dict[int, str] = {}
    chars = 0
    for index in prompts.indexes:
        text = prompts.prompt(index).text
        size = len(text) if prompts.is_readable(index) else _CHARS_A_LINE + 1
        if group and (len(group) == _ROWS_A_LINE or chars + size > _CHARS_A_LINE):
            yield group
            group, chars = {}, 0
        group[index] = text
        chars += size
    if group:
        yield group


def _explained(error: Json) -> str:
    hint = " --truncate shortens such rows." if error["code"] == "context_length_exceeded" else ""
    return f"{error['message']}{hint}"
