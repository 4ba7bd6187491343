"""A sheet as a table of what its user sees."""

import logging
import zipfile
import zlib
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.parsers.expat import ExpatError

from inferq_shared.errors import InferqError, describe
from inferq_shared.tables.formats.workbook import header, markup
from inferq_shared.tables.formats.workbook.book import Book, SheetEntry
from inferq_shared.tables.formats.workbook.cells import (
    MAX_CELLS,
    Cells,
    EnoughRows,
    Formatted,
    RichValue,
    require_few_cells,
    shown,
)
from inferq_shared.tables.formats.workbook.layout import Layout, lay_out
from inferq_shared.tables.formats.workbook.package import Package
from inferq_shared.tables.formats.workbook.worksheet import Worksheet
from inferq_shared.tables.table import HEAD_ROWS, Table, find_header, folded

log = logging.getLogger(__name__)

# Zip, XML and the attributes' values each report a bad file in their own way. A password is a RuntimeError.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ExpatError, ValueError, LookupError, ArithmeticError)


@dataclass
class Sheet(Table):
    worksheet: Worksheet = field(kw_only=True, repr=False)
    layout: Layout = field(kw_only=True, repr=False)
    # The text of each row of `rows`, and of the totals rows too.
    texts: list[list[Any]] = field(kw_only=True, repr=False)

    def shown(self, index: int) -> list[Any]:
        return self.texts[index]


def read(path: Path, names: Collection[str], title: str | None) -> Sheet:
    data = path.read_bytes()
    try:
        worksheet = _choose(Book(Package(path, data)), names, title)
    except _DAMAGE as error:
        raise InferqError(f"{path} is damaged, has a password, or is not xlsx ({describe(error)}).") from None
    layout = lay_out(worksheet, header.find(worksheet, names))
    sheet = _tabulate(worksheet, layout)
    _remark(sheet)
    return sheet


def _choose(book: Book, names: Collection[str], title: str | None) -> Worksheet:
    """Without a title, the sheet that has the prompt's columns. If several do, the one that the workbook opens at."""
    entries = [entry for entry in book.sheets if title is None or folded(entry.title) == folded(title)]
    if not entries:
        raise InferqError(f"There is no sheet {title!r}. The sheets are: {', '.join(e.title for e in book.sheets)}.")
    if len(entries) == 1:
        return _load(book, entries[0])
    found = {entry: find_header(_first_rows(book, entry), names)[1] for entry in entries}
    if max(found.values()) < len(set(map(folded, names))):
        # A name may join two headings. The merged ranges that show this are listed after a sheet's last row.
        merged = (entry for entry in entries if b"mergeCell" in book.package.read(entry.part))
        found |= {entry: len(header.find(_load(book, entry), names).asked) for entry in merged}
    chosen = max(entries, key=lambda entry: (found[entry], entry.visible, entry.active))
    log.warning(f"Reading the sheet {chosen.title!r}. --sheet names another.")
    return _load(book, chosen)


def _load(book: Book, entry: SheetEntry) -> Worksheet:
    worksheet = Worksheet(book, entry)
    # Merged ranges cannot overlap, so only a damaged list of them adds up to this.
    last = max(worksheet.cells.places, default=0)
    height = max(last + 1, HEAD_ROWS)
    require_few_cells(sum(len(merge.columns) * min(len(merge.rows), height) for merge in worksheet.merges))
    return worksheet


def _first_rows(book: Book, entry: SheetEntry) -> list[list[Any]]:
    cells = Cells(book, HEAD_ROWS)
    with suppress(EnoughRows):
        markup.parse(book.package.read(entry.part), cells)
    return [list(map(shown, row)) for row in cells.rows]


def _tabulate(worksheet: Worksheet, layout: Layout) -> Sheet:
    """Uses up the worksheet's cells, so that they are not held twice."""
    grid, names, first = worksheet.cells.rows, layout.header.names, layout.header.bottom + 1
    width = max([len(names), *map(len, grid[first:])])
    # Empty cells are nulls in a record, but one stray value far to the right must not multiply the table's size.
    padding = [None] * (width if width * len(grid) <= MAX_CELLS else 0)
    above = [[*map(shown, row), *padding[len(row) :]] for row in grid[: first - 1]]
    for column, cells in layout.header.headings.items():
        if cells.top < len(above):
            # It has moved down into the one row of names.
            above[cells.top][column] = None
    rows, texts = [], []
    for number in range(first, len(grid)):
        row, grid[number] = grid[number] + padding[len(grid[number]) :], []
        texts.append([cell.text if type(cell) is Formatted else cell for cell in row])
        is_record = number < layout.end and number not in layout.totals
        rows.append([cell.value if type(cell) is Formatted else cell for cell in row] if is_record else [])
    return Sheet(names + [""] * (width - len(names)), rows, above, worksheet=worksheet, layout=layout, texts=texts)


def _remark(sheet: Sheet) -> None:
    """Says what is left out or cannot be trusted, where that touches the prompt's columns."""
    layout, cells, asked = sheet.layout, sheet.worksheet.cells, sheet.layout.header.asked
    if totals := sorted(layout.totals):
        others = f", and {len(totals) - 1:,} more like it" if len(totals) > 1 else ""
        log.warning(f"Leaving out row {totals[0] + 1}, which holds totals{others}.")
    below = sheet.texts[layout.end - layout.header.bottom - 1 :]
    if count := sum(any(row[column] for column in asked if column < len(row)) for row in below):
        log.warning(f"Leaving out what is below the table's end in row {layout.end}: {count:,} of the rows.")
    for column in asked:
        name = sheet.columns[column]
        if any(column < len(row) and type(row[column]) is RichValue for row in sheet.rows):
            log.warning(f"The column {name!r} has pictures or linked data in its cells, which are read as empty.")
        if column in cells.formula_columns and sheet.worksheet.book.calculates_on_load and not cells.has_nonzero_result:
            log.warning(
                f"Every formula in the column {name!r} gives 0, as if the workbook was never calculated. "
                "If that is wrong, open it in a spreadsheet program and save it."
            )
