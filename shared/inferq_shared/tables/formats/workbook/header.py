"""Finds a sheet's header, which may be several rows tall, and names its columns."""

import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from inferq_shared.tables.formats.workbook.cells import shown
from inferq_shared.tables.formats.workbook.ranges import Range
from inferq_shared.tables.formats.workbook.worksheet import Worksheet
from inferq_shared.tables.table import HEAD_ROWS, as_text, find_header, folded

_MAX_LEVELS = 3
_PUNCTUATION = re.compile(r"[\s/:.>|\-]+")


class Heading(NamedTuple):
    text: str
    # One cell, unless it is merged.
    cells: Range


class Header(NamedTuple):
    top: int
    bottom: int
    names: list[str]
    # The cell that names each column that has a name.
    headings: dict[int, Range]
    # The columns that the prompt asks for.
    asked: list[int]


def find(sheet: Worksheet, names: Collection[str]) -> Header:
    head = _Head(sheet, names)
    candidates = [head.ending_at(row) for row in range(min(HEAD_ROWS, len(sheet.cells.rows)) or 1)]
    row, found = find_header([candidate.names for candidate in candidates], names)
    # Where a table or a filter begins is better evidence than a row's width.
    marked = [table.body.start - 1 for table in sheet.tables] + ([sheet.filter.top] if sheet.filter else [])
    marked = [mark for mark in marked if 0 <= mark < len(candidates)]
    row = min((mark for mark in marked if found and len(candidates[mark].asked) >= found), default=row)
    header = candidates[row]
    for _ in range(_MAX_LEVELS - 1):
        if any(table.body.start == header.bottom + 1 for table in sheet.tables) or not head.continues(header):
            break
        if len((taller := head.ending_at(header.bottom + 1)).asked) < len(header.asked):
            break
        header = taller
    return header


class _Head:
    """The first rows, in which every cell of a merged range has that range's heading."""

    def __init__(self, sheet: Worksheet, names: Collection[str]) -> None:
        self._asked = {folded(name): name for name in names}
        self._asked_by_words = {_words(name): name for name in names}
        self._rows: list[dict[int, Heading]] = [{} for _ in range(HEAD_ROWS + _MAX_LEVELS)]
        for row, cells in enumerate(sheet.cells.rows[: len(self._rows)]):
            for column, cell in enumerate(cells):
                if (text := as_text(shown(cell))).strip():
                    self._rows[row][column] = Heading(text, Range(row, column, row, column))
        for merge in sheet.merges:
            if merge.top < len(self._rows) and (heading := self._rows[merge.top].get(merge.left)):
                for headings in self._rows[merge.top : merge.bottom + 1]:
                    headings.update(dict.fromkeys(merge.columns, heading._replace(cells=merge)))

    def ending_at(self, bottom: int) -> Header:
        top = bottom
        while top > max(0, bottom - _MAX_LEVELS + 1) and self._heads_next_row(top - 1):
            top -= 1
        levels = self._rows[top : bottom + 1]
        paths: dict[int, list[Heading]] = {}
        for column in sorted({column for level in levels for column in level}):
            path = list(dict.fromkeys(level[column] for level in levels if column in level))
            # A wide heading with nothing under it names its first column only.
            if path[-1].cells.left == column:
                paths[column] = path
        repeats = Counter(folded(path[-1].text) for path in paths.values())
        names = [""] * (max(paths, default=-1) + 1)
        for column, path in paths.items():
            names[column] = self._name(path, repeats[folded(path[-1].text)] == 1)
        asked = [column for column in paths if folded(names[column]) in self._asked]
        return Header(top, bottom, names, {column: path[-1].cells for column, path in paths.items()}, asked)

    def continues(self, header: Header) -> bool:
        """Whether the next row belongs to the header. In doubt it does not, since a record would be lost."""
        upper, lower = self._rows[header.bottom], self._rows[header.bottom + 1]
        ranges = {heading.cells for heading in upper.values()}
        tall = sum(cells.bottom > header.bottom and len(cells.rows) <= _MAX_LEVELS for cells in ranges)
        if not (groups := self._groups(header.bottom)):
            # One tall range may be a note beside the table.
            return 2 * tall > len(ranges)
        filled = (column for column in header.asked or upper if column in upper and column in lower)
        return bool(tall) or all(upper[column] in groups for column in filled)

    def _heads_next_row(self, row: int) -> bool:
        return any(cells.bottom > row for _, cells in self._rows[row].values()) or bool(self._groups(row))

    def _groups(self, row: int) -> set[Heading]:
        """The merged headings that stand over several others. One that stands alone over all of them is a title."""
        upper, lower = self._rows[row], self._rows[row + 1]
        pairs = {(upper[column], heading) for column, heading in lower.items() if column in upper}
        if len(set(upper.values())) == 1 and lower.keys() <= upper.keys():
            return set()
        return {group for group, count in Counter(group for group, _ in pairs).items() if count > 1}

    def _name(self, path: list[Heading], is_unique: bool) -> str:
        """A sub-heading goes by its own text where that is unique, unless the prompt gives its group too."""
        texts = [heading.text for heading in path]
        if len(texts) == 1 or (is_unique and folded(texts[-1]) in self._asked):
            return texts[-1]
        spellings = [" ".join(texts[start:]) for start in range(len(texts) - 1)]
        # A heading over this column alone, as with a unit beneath it, is a name for it too.
        spellings += [heading.text for heading in path[:-1] if len(heading.cells.columns) == 1]
        for spelling in spellings:
            if name := self._asked_by_words.get(_words(spelling)):
                return spelling if folded(spelling) == folded(name) else name
        return texts[-1] if is_unique else " ".join(spellings[0].split())


def _words(name: str) -> str:
    """{Q1 score}, {Q1 / score} and {Q1.score} are one name."""
    return _PUNCTUATION.sub(" ", folded(name))
