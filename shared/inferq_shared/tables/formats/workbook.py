"""Excel workbooks."""

import io
import logging
import re
import warnings
from collections.abc import Collection
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

from openpyxl import Workbook, load_workbook
from openpyxl.utils.escape import unescape
from openpyxl.worksheet.worksheet import Worksheet

from inferq_shared.errors import InferqError, describe
from inferq_shared.tables.table import HEAD_ROWS, Added, Table, as_text, find_header, folded, joined, width

log = logging.getLogger(__name__)

MAX_ROWS = 2**20
_MAX_CELL_CHARS = 32_767
_CUT_MARK = f"… [cut: a cell holds {_MAX_CELL_CHARS:,} characters]"
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
# Excel keeps 15 digits of a number.
_MAX_EXACT_NUMBER = 10**15


class Uncalculated(str):
    """A formula that was saved without its result."""


@dataclass
class Sheet(Table):
    worksheet: Worksheet = field(kw_only=True)


def read(path: Path, names: Collection[str], title: str | None) -> Sheet:
    data = path.read_bytes()
    worksheet = _choose(_load(path, data, rich_text=True), names, title)
    # openpyxl gives either the formulas or their results.
    results: dict[str, Any] = {}
    if any(cell.data_type == "f" for row in worksheet.iter_rows() for cell in row):
        calculated = _load(path, data, data_only=True, read_only=True)[worksheet.title]
        calculated.reset_dimensions()
        cells = (cell for row in calculated.iter_rows() for cell in row)
        results = {cell.coordinate: cell.value for cell in cells if cell.value is not None or cell.data_type != "n"}
    rows = [[_shown(cell, results) for cell in row] for row in worksheet.iter_rows()] or [[]]
    header, _ = find_header(rows, names)
    used = max([*map(width, rows[header:]), *(cells.max_col for cells in worksheet.merged_cells.ranges)])
    columns = [as_text(name) for name in rows[header][:used]]
    return Sheet(columns, [row[:used] for row in rows[header + 1 :]], rows[:header], worksheet=worksheet)


def write(path: Path, table: Table, added: Added) -> None:
    """A workbook gets the new columns in place, so that its formats, formulas and other sheets stay."""
    worksheet: Any = table.worksheet if isinstance(table, Sheet) else Workbook().active
    for number, (old, new) in enumerate(joined(table, added), 1):
        cells = enumerate(new, len(old) + 1) if isinstance(table, Sheet) else enumerate([*old, *new], 1)
        for column, value in cells:
            if value is not None:
                _put(worksheet.cell(number, column), value)
    worksheet.parent.save(path)


def _load(path: Path, data: bytes, **options: bool) -> Workbook:
    try:
        with warnings.catch_warnings(action="ignore"):
            return load_workbook(io.BytesIO(data), **options)
    except Exception as error:
        # Zip, XML and openpyxl each report a bad file in their own way.
        raise InferqError(f"{path} is damaged, has a password, or is not xlsx ({describe(error)}).") from None


def _choose(book: Workbook, names: Collection[str], title: str | None) -> Worksheet:
    """Without a title, the sheet that has the prompt's columns. If several do, the one that the workbook opens at."""
    sheets = [sheet for sheet in book.worksheets if title is None or folded(sheet.title) == folded(title)]
    if not sheets:
        raise InferqError(f"There is no sheet {title!r}. The sheets are: {', '.join(book.sheetnames)}.")

    def fit(sheet: Worksheet) -> tuple[int, bool, bool]:
        head = list(sheet.iter_rows(max_row=min(HEAD_ROWS, sheet.max_row), values_only=True))
        return find_header(head, names)[1], sheet.sheet_state == "visible", sheet is book.active

    chosen = max(sheets, key=fit)
    if len(sheets) > 1:
        log.warning(f"Reading the sheet {chosen.title!r}. --sheet names another.")
    return chosen


def _shown(cell: Any, results: dict[str, Any]) -> Any:
    """The cell's value. Where its format changes what a number means, the text that Excel shows."""
    value = cell.value
    if cell.data_type == "f":
        value = results.get(cell.coordinate, Uncalculated(getattr(value, "text", value)))
    elif cell.data_type == "s" and value is not None:
        return unescape(str(value)).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if type(value) in (int, float):
        if re.fullmatch("00+", cell.number_format) and value == int(value):
            return f"{int(value):0{len(cell.number_format)}}"
        if cell.number_format.endswith("0%"):
            return f"{value * 100:.15g}%"
    return value


def _put(cell: Any, value: Any) -> None:
    number = isinstance(value, int | float | Decimal)
    if not isinstance(value, str | list | dict) and (not number or abs(value) < _MAX_EXACT_NUMBER):
        cell.value = value
        return
    text = _NOT_XML.sub("\ufffd", as_text(value))
    # Excel counts UTF-16 units.
    if len(units := text.encode("utf-16-le")) > 2 * _MAX_CELL_CHARS:
        text = units[: 2 * (_MAX_CELL_CHARS - len(_CUT_MARK))].decode("utf-16-le", "ignore") + _CUT_MARK
        log.warning(
            f"The text in {cell.coordinate} is too long for a cell, and was cut. A .csv output holds any length."
        )
    cell.value = text
    # openpyxl takes text that begins with = for a formula, and #N/A for an error.
    cell.data_type = "s"
    if text.startswith(("=", "+", "-", "@")):
        cell.quotePrefix = True
