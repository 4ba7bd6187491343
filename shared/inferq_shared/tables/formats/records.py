"""JSON Lines."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from inferq_shared import jsontext
from inferq_shared.errors import InferqError
from inferq_shared.protocol.embedding.vectors import to_decimals
from inferq_shared.protocol.jobs import Json
from inferq_shared.tables.formats.text import open_text
from inferq_shared.tables.table import Added, Table, as_text, folded, in_parts, new_columns, width


@dataclass
class Records(Table):
    # Each row's line, which the output repeats as it was written.
    lines: dict[int, str] = field(default_factory=dict)


def objects(path: Path, encoding: str | None) -> Iterator[tuple[int, str, Json]]:
    """The number, text and object of each line that is not blank."""
    decoder = json.JSONDecoder(parse_float=Decimal)
    with open_text(path, encoding) as file:
        for number, line in enumerate(file, 1):
            if not (text := line.lstrip("\ufeff").strip()):
                continue
            try:
                record, problem = decoder.decode(text), ""
            except (ValueError, RecursionError) as error:
                record, problem = None, f" ({getattr(error, 'msg', error)})"
            if not isinstance(record, dict):
                raise InferqError(f"{path}: Line {number} is not a JSON object{problem}. Expected one on each line.")
            yield number, text, record


def read(path: Path, encoding: str | None, size: int | None) -> Iterator[Table]:
    columns, places = list[str](), dict[str, int]()
    if size:
        # A key may first appear in the last part.
        for *_, record in objects(path, encoding):
            _add_columns(record, columns, places)
    offset = 0
    for _, part in in_parts(objects(path, encoding), size):
        table = Records(columns, [], has_header=False, offset=offset)
        for number, text, record in part:
            try:
                jsontext.require_storable(record)
            except InferqError as error:
                raise InferqError(f"{path}: Line {number}: {error}") from None
            _add_columns(record, columns, places)
            cells = {places[name]: value for name, value in record.items()}
            table.rows += [[] for _ in range(number - 1 - offset - len(table.rows))]
            table.lines[len(table.rows)] = text
            table.rows.append([cells.get(n) for n in range(len(columns))])
        offset += len(table.rows)
        yield table


def _add_columns(record: Json, columns: list[str], places: dict[str, int]) -> None:
    for name in record:
        if name not in places:
            # Another spelling of an earlier key is the same column, unless one record has both.
            taken = {places.get(other) for other in record}
            alike = (n for n, column in enumerate(columns) if folded(column) == folded(name))
            places[name] = next((n for n in alike if n not in taken), len(columns))
            columns += [name] if places[name] == len(columns) else []


def write(path: Path, table: Table, added: Added) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        write_to(file, table, added)


def write_to(file: TextIO, table: Table, added: Added) -> None:
    names = new_columns([name or "column" for name in table.columns], added.columns)
    for index, row in enumerate(table.rows):
        if isinstance(table, Records):
            line = table.lines.get(index)
        else:
            line = _dump(dict(zip(names, row, strict=False))) if index in added.rows or width(row) else None
        if line and index in added.rows:
            new = _dump(dict(zip(added.columns, added.rows[index], strict=True)))
            line = f"{line[:-1]}, {new[1:]}"
        if line:
            file.write(f"{line}\n")


def _dump(record: Json) -> str:
    return jsontext.dump({name: _plain(value) for name, value in record.items()}).decode()


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return to_decimals(value)
    return value if isinstance(value, int | float | list | dict | None) else as_text(value)
