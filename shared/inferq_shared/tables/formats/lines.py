"""A .txt file: a prompt on each line, unless it is a table, as Excel's "Unicode Text" is."""

import itertools
from collections.abc import Collection, Iterator
from pathlib import Path

from inferq_shared.tables.formats.text import open_text
from inferq_shared.tables.table import HEAD_ROWS, Table, folded, in_parts


def read(path: Path, encoding: str | None, size: int | None) -> Iterator[Table]:
    with open_text(path, encoding) as file:
        for offset, rows in in_parts(([line.removesuffix("\n")] if line.strip() else [] for line in file), size):
            yield Table(["prompt"], rows, has_header=False, offset=offset)


def has_header(path: Path, names: Collection[str], encoding: str | None) -> bool:
    with open_text(path, encoding) as file:
        head = list(itertools.islice(filter(str.strip, file), HEAD_ROWS))
    first, wanted = head[0] if head else "", set(map(folded, names))
    if "prompt" in wanted:
        # Plain lines would do, so only a first line that is plainly a header makes it a table.
        return "\t" in first and "prompt" in _cells(first, "\t")
    # With tabs it is a table even if a name is mistyped, so that the error lists its columns.
    return any("\t" in line for line in head) or any(wanted & _cells(first, delimiter) for delimiter in "\t,;|")


def _cells(line: str, delimiter: str) -> set[str]:
    return {folded(cell.strip().strip('"')) for cell in line.split(delimiter)}
