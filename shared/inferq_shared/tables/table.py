"""Rows and columns, whichever kind of file they came from."""

import datetime
import itertools
import json
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")
# A header is looked for among this many rows.
HEAD_ROWS = 100


@dataclass
class Table:
    columns: list[str]
    # Empty rows too, so that the output lines up with the input. A row may be shorter than the header.
    # These are the values with their types, and a row that is no record, such as a totals row, is empty here.
    rows: list[list[Any]]
    # The title, and whatever else is above the header.
    above: list[list[Any]] = field(default_factory=list)
    has_header: bool = True
    # In a part of a table, the number of rows in the earlier parts.
    offset: int = field(default=0, kw_only=True)

    def number(self, index: int) -> int:
        """The row's number as the user sees it."""
        return len(self.above) + self.has_header + self.offset + index + 1

    def shown(self, index: int) -> list[Any]:
        """The row as the user sees it."""
        return self.rows[index]

    def value(self, index: int, column: int) -> Any:
        """What the model reads of a cell."""
        return self.shown(index)[column] if column < len(self.rows[index]) else None


@dataclass
class Added:
    """The columns that the output adds, with their values by row index."""

    columns: list[str]
    rows: dict[int, list[Any]]


def joined(table: Table, added: Added) -> Iterator[tuple[list[Any], list[Any]]]:
    """Each row of the output, as the input's cells, as they are shown, and the new ones."""
    yield from ((row, []) for row in table.above)
    yield table.columns, added.columns
    for index, row in enumerate(map(table.shown, range(len(table.rows)))):
        padding = [None] * (len(table.columns) - len(row))
        yield (row + padding, added.rows.get(index, [None] * len(added.columns))) if row else ([], [])


def in_parts(items: Iterable[T], size: int | None) -> Iterator[tuple[int, list[T]]]:
    """Each part after its offset. There is at least one, and without a size only one."""
    remaining, offset = iter(items), 0
    while (part := list(itertools.islice(remaining, size))) or not offset:
        yield offset, part
        offset += len(part) or 1


def as_text(value: Any) -> str:
    match value:
        case str():
            return value
        case None:
            return ""
        case datetime.datetime():
            return str(value).removesuffix(" 00:00:00")
        case bool() | list() | dict():
            return json.dumps(value, ensure_ascii=False, default=float)
    return str(value)


def folded(name: Any) -> str:
    """A column's name, without the differences that people do not mean."""
    visible = "".join(char for char in as_text(name) if unicodedata.category(char) != "Cf")
    return " ".join(unicodedata.normalize("NFKC", visible).casefold().replace("_", " ").split())


def width(row: Sequence[Any]) -> int:
    """Up to the last cell that holds something."""
    return next((n for n in range(len(row), 0, -1) if as_text(row[n - 1]).strip()), 0)


def find_header(rows: Sequence[Sequence[Any]], names: Collection[str]) -> tuple[int, int]:
    """The header's index, and how many of the prompt's names it holds. Failing names, a title is told by its width."""
    head = [[name for name in map(folded, row) if name] for row in rows[:HEAD_ROWS]]
    usual = Counter(len(row) for row in head if row).most_common(1)
    least = min(usual[0][0], 2) if usual else 0
    wanted = set(map(folded, names))
    scores = [(len(wanted.intersection(row)), len(row) >= least) for row in head]
    return (scores.index(max(scores)), max(scores)[0]) if scores else (0, 0)


def new_columns(names: Sequence[str], existing: Sequence[str]) -> list[str]:
    """A name that is taken gets a number."""
    taken, columns = set(map(folded, existing)), []
    for name in names:
        column, number = name, 1
        while folded(column) in taken:
            column = f"{name}_{(number := number + 1)}"
        taken.add(folded(column))
        columns.append(column)
    return columns
