"""CSV and TSV."""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from inferq_shared.errors import InferqError
from inferq_shared.limits import MAX_FILE_BYTES
from inferq_shared.tables.formats.text import open_text
from inferq_shared.tables.table import HEAD_ROWS, Added, Table, as_text, find_header, in_parts, joined, width

_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*(\r\n|\r|\n)', re.IGNORECASE)
_FORMULA = re.compile(r"\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?[$€£¥]?([0-9]+([.,][0-9]+)*|\.[0-9]+)([eE][+-]?[0-9]+)?(%|\s?[$€£¥])?")
_HEAD_CHARS = 2**20


@dataclass(frozen=True)
class Dialect:
    """The defaults are what Excel opens properly: without a BOM it assumes a legacy encoding."""

    delimiter: str = ","
    encoding: str = "utf-8-sig"
    newline: str = "\r\n"
    sep_line: str = ""


@dataclass
class Delimited(Table):
    dialect: Dialect = Dialect()
    suffix: str = ""


def read(path: Path, suffix: str, names: Collection[str], encoding: str | None, size: int | None) -> Iterator[Table]:
    csv.field_size_limit(MAX_FILE_BYTES)
    with open_text(path, encoding, newline="") as file:
        head = file.read(_HEAD_CHARS)
        if sep := _SEP_LINE.match(head):
            head, delimiter = head[sep.end() :], sep[1]
        else:
            candidates = ",;\t|" if suffix == ".csv" else "\t,;|"
            delimiter = max(candidates, key=lambda candidate: _fit(head, candidate, names))
        newline = re.search(r"\r\n|\r|\n", head)
        dialect = Dialect(
            delimiter,
            # A legacy encoding cannot hold every answer.
            Dialect.encoding if encoding else file.encoding,
            newline[0] if newline else Dialect.newline,
            sep[0] if sep else "",
        )
        later = _rows(path, file, sep.end() if sep else 0, delimiter)
        header, _ = find_header(first := list(itertools.islice(later, HEAD_ROWS)), names)
        columns = first[header] if first else []
        for offset, rows in in_parts(itertools.chain(first[header + 1 :], later), size):
            table = Delimited(columns, rows, first[:header], dialect=dialect, suffix=suffix, offset=offset)
            _trim(path, table)
            yield table


def _trim(path: Path, table: Delimited) -> None:
    count = len(table.columns)
    for index, row in enumerate(table.rows):
        if len(row) > count and width(row) > count:
            raise InferqError(
                f"{path}: row {table.number(index)} has {width(row)} values, and the header on row "
                f"{len(table.above) + 1} has {count}. Put quotes around values that hold {table.dialect.delimiter!r}, "
                "or name every column."
            )
        del row[count:]


def write(path: Path, table: Table, added: Added, suffix: str, piped: bool) -> None:
    delimiter = "\t" if suffix == ".tsv" else ","
    # The next program in a pipe would take a BOM for part of the first name.
    dialect = Dialect(delimiter, "utf-8", "\n") if piped else Dialect(delimiter)
    if isinstance(table, Delimited) and table.suffix == suffix:
        dialect = table.dialect
    # A formula in a CSV is its owner's. In any other input, such a value is text.
    own = isinstance(table, Delimited)
    # The csv module quotes only those line breaks that its terminator holds, so the terminator is swapped afterwards.
    line = io.StringIO()
    writer = csv.writer(line, delimiter=dialect.delimiter, lineterminator="\r\n")
    with path.open("w", encoding=dialect.encoding, newline="") as file:
        file.write(dialect.sep_line)
        for old, new in joined(table, added):
            writer.writerow([*(old if own else map(_inert, old)), *map(_inert, new)])
            file.write(line.getvalue().removesuffix("\r\n") + dialect.newline)
            line.seek(0)
            line.truncate()


def _inert(value: Any) -> str:
    """A spreadsheet would run text that looks like a formula."""
    text = as_text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _fit(head: str, delimiter: str, names: Collection[str]) -> tuple[int, int, int]:
    """The right delimiter shows the prompt's columns in a wide header that no row overflows."""
    rows = list(itertools.islice(csv.reader(io.StringIO(head, newline=""), delimiter=delimiter), HEAD_ROWS))
    header, found = find_header(rows, names)
    columns = len(rows[header]) if rows else 0
    return found, columns, -sum(len(row) > columns for row in rows[header:])


def _rows(path: Path, file: TextIO, skipped_chars: int, delimiter: str) -> Iterator[list[str]]:
    def parse(**options: Any) -> Iterator[list[str]]:
        file.seek(0)
        file.read(skipped_chars)
        return csv.reader(file, delimiter=delimiter, **options)

    # The whole file decides how its first row is read.
    sound = 0
    with suppress(csv.Error):
        for _ in parse(strict=True):
            sound += 1
        return parse(strict=True)
    if delimiter == "\t":
        # Spreadsheets quote TSV as they do CSV. To most other programs, a quote in it is only a character.
        return parse(quoting=csv.QUOTE_NONE)
    raise InferqError(f'{path}: row {sound + 1} has a stray or unclosed quote. Within a value, write " as "".')
