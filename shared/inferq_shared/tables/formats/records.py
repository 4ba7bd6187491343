"""JSON Lines."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path

from inferq_shared import jsontext
from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Json
from inferq_shared.tables.formats.text import open_text
from inferq_shared.tables.table import Added, Table, as_text, folded, new_columns, width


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


def read(path: Path, encoding: str | None) -> Records:
    table, places = Records([], [], has_header=False), dict[str, int]()
    for number, text, record in objects(path, encoding):
        try:
            jsontext.require_storable(record)
        except InferqError as error:
            raise InferqError(f"{path}: Line {number}: {error}") from None
        for name in record:
            if name not in places:
                # Another spelling of an earlier key is the same column, unless one record has both.
                taken = {places.get(other) for other in record}
                alike = (n for n, column in enumerate(table.columns) if folded(column) == folded(name))
                places[name] = next((n for n in alike if n not in taken), len(table.columns))
                table.columns += [name] if places[name] == len(table.columns) else []
        cells = {places[name]: value for name, value in record.items()}
        table.rows += [[] for _ in range(number - 1 - len(table.rows))]
        table.rows.append([cells.get(n) for n in range(len(table.columns))])
        table.lines[number - 1] = text
    return table


def write(path: Path, table: Table, added: Added) -> None:
    names = new_columns([name or "column" for name in table.columns], added.columns)
    with path.open("w", encoding="utf-8", newline="\n") as file:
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
    plain = {name: v if isinstance(v, int | float | list | dict | None) else as_text(v) for name, v in record.items()}
    return jsontext.dump(plain).decode()
