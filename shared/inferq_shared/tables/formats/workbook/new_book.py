"""A workbook for a table that came from another kind of file."""

import datetime
from pathlib import Path
from typing import Any

from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell

from inferq_shared.tables.formats.workbook.markup import protect_escapes
from inferq_shared.tables.formats.workbook.values import cell_text, is_cell_number
from inferq_shared.tables.table import Added, Table, joined


def write(path: Path, table: Table, added: Added) -> None:
    book = Workbook(write_only=True)
    sheet = book.create_sheet("Sheet")
    for row, (old, new) in enumerate(joined(table, added)):
        sheet.append([_cell(sheet, value, row, column) for column, value in enumerate([*old, *new])])
    book.save(path)


def _cell(sheet: Any, value: Any, row: int, column: int) -> Any:
    # A cell has no time zone, so a moment that has one is written as text.
    is_time = isinstance(value, datetime.date | datetime.time | datetime.timedelta)
    if value is None or is_cell_number(value) or (is_time and getattr(value, "tzinfo", None) is None):
        return value
    text = protect_escapes(cell_text(value, row, column))
    if not text.startswith(("=", "+", "-", "@", "#")):
        return text
    cell = WriteOnlyCell(sheet, text)
    # openpyxl takes text that begins with = for a formula, and #N/A for an error.
    cell.data_type = "s"
    cell.quotePrefix = True
    return cell
