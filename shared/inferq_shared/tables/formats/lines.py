"""A .txt file: a prompt on each line, unless it is a table, as Excel's "Unicode Text" is."""

import itertools
from collections.abc import Collection
from pathlib import Path

from inferq_shared.tables.formats.text import open_text
from inferq_shared.tables.table import HEAD_ROWS, Table, find_header, folded


def read(path: Path, encoding: str | None) -> Table:
    with open_text(path, encoding) as file:
        rows = [[line.removesuffix("\n")] if line.strip() else [] for line in file]
    return Table(["prompt"], rows, has_header=False)


def has_header(path: Path, names: Collection[str], encoding: str | None) -> bool:
    with open_text(path, encoding) as file:
        lines = itertools.islice(filter(str.strip, file), HEAD_ROWS)
        head = [[cell.strip().strip('"') for cell in line.split("\t")] for line in lines]
    if "prompt" in map(folded, names):
        # Plain lines would do, so only a first line that is plainly a header makes it a table.
        return any(len(row) > 1 and "prompt" in map(folded, row) for row in head[:1])
    # With tabs it is a table even if a name is mistyped, so that the error lists its columns.
    return find_header(head, names)[1] > 0 or any(len(row) > 1 for row in head)
