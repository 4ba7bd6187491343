"""Reads a sheet's cells in one pass, and notes where each row lies in the XML."""

import math
from typing import Any, NamedTuple
from xml.parsers import expat

from openpyxl.utils.datetime import CALENDAR_MAC_1904, CALENDAR_WINDOWS_1900, from_ISO8601, to_excel

from inferq_shared.errors import InferqError
from inferq_shared.tables.formats.workbook import markup
from inferq_shared.tables.formats.workbook.aggregates import Aggregate, find_aggregate
from inferq_shared.tables.formats.workbook.book import Book
from inferq_shared.tables.formats.workbook.ranges import MAX_COLUMNS, MAX_ROWS, Range, column_index
from inferq_shared.tables.table import as_text

# The gaps count too: a few bytes can put a value in a row's last column.
MAX_CELLS = 50_000_000


class Uncalculated(str):
    """A formula that was saved without its result."""


class RichValue(str):
    """A picture or a linked data type. It has no text, and the file holds #VALUE! in its place for older programs."""


class Formatted(NamedTuple):
    """A value that is shown as other than itself."""

    value: Any
    text: str


class RowPlace(NamedTuple):
    prefix: str
    # Where its start tag and its end tag begin.
    start: int
    close: int
    # New cells from this column on can go right before the end tag. MAX_COLUMNS if none can.
    free_column: int


class EnoughRows(Exception):
    pass


def shown(cell: Any) -> Any:
    return cell.text if type(cell) is Formatted else cell


def require_few_cells(count: int) -> None:
    if count > MAX_CELLS:
        raise InferqError(f"The sheet spans more than {MAX_CELLS:,} cells. Save the table as a .csv file.", "too_large")


class Cells:
    """Raises EnoughRows on reaching `row_limit`."""

    name = "sheetData"

    def __init__(self, book: Book, row_limit: int | None = None) -> None:
        # A cell is None, a str or Formatted. A row ends with its last cell that holds something.
        self.rows: list[list[Any]] = []
        self.places: dict[int, RowPlace] = {}
        self.aggregates: dict[int, list[Aggregate]] = {}
        # What array formulas fill, or will when they are calculated.
        self.arrays: list[Range] = []
        # The columns that have formulas, and whether any formula's saved result is other than 0.
        self.formula_columns: set[int] = set()
        self.has_nonzero_result = False
        self._book, self._row_limit = book, row_limit
        self._row, self._column, self._count = -1, -1, 0
        self._row_start, self._free_column, self._numbered = 0, 0, True
        self._cell: dict[str, str] = {}
        self._runs: list[str] = []
        self._formula: dict[str, str] | None = None
        self._formula_runs: list[str] = []
        self._shared_aggregates: dict[str, Aggregate] = {}
        self._has_value = self._phonetic = False

    def attach(self, parser: expat.XMLParserType, tree: markup.TreeBuilder) -> None:
        self._parser, self._tree = parser, tree
        parser.StartElementHandler, parser.EndElementHandler, parser.CharacterDataHandler = self._start, self._end, None

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        match tag.rpartition(":")[2]:
            case "c":
                self._cell, self._formula, self._has_value = attributes, None, False
                self._runs.clear()
            case "v" | "t" if not self._phonetic:
                self._has_value = True
                self._parser.CharacterDataHandler = self._runs.append
            case "row":
                self._numbered = "r" in attributes
                self._row = int(float(attributes["r"])) - 1 if self._numbered else self._row + 1
                self._column, self._row_start = -1, self._parser.CurrentByteIndex
                # A row's own style is for its empty cells, so new ones need more than appending.
                self._free_column = MAX_COLUMNS if "s" in attributes else 0
                if self._row_limit is not None and self._row >= self._row_limit:
                    raise EnoughRows
            case "is":
                # Some programs write the text as a value too.
                self._runs.clear()
            case "f":
                self._formula, self._formula_runs = attributes, []
                self._parser.CharacterDataHandler = self._formula_runs.append
            case "rPh":
                self._phonetic = True
            case "extLst":
                self._free_column = MAX_COLUMNS

    def _end(self, tag: str) -> None:
        match tag.rpartition(":")[2]:
            case "v" | "t" | "f":
                self._parser.CharacterDataHandler = None
            case "c":
                self._end_cell()
            case "row":
                self._require_inside()
                close, free = self._parser.CurrentByteIndex, self._free_column or MAX_COLUMNS
                self.places[self._row] = RowPlace(tag.removesuffix("row"), self._row_start, close, free)
            case "rPh":
                self._phonetic = False
            case self.name:
                self._tree.resume()

    def _end_cell(self) -> None:
        if reference := self._cell.get("r"):
            letters = reference.rstrip("0123456789")
            self._column = column = column_index(letters)
            if not self._numbered and letters != reference:
                self._row = int(reference[len(letters) :]) - 1
        else:
            self._column = column = self._column + 1
        if column >= self._free_column:
            self._free_column = column + 1
        text = "".join(self._runs)
        cell = self._value(text) if text else None
        if self._formula is not None:
            cell = self._formula_result(self._formula, text, cell)
        if cell is None:
            return
        self._require_inside()
        if self._row >= len(self.rows):
            self.rows += ([] for _ in range(self._row + 1 - len(self.rows)))
        row = self.rows[self._row]
        if column >= len(row):
            self._count += column + 1 - len(row)
            require_few_cells(self._count)
            row += [None] * (column + 1 - len(row))
        row[column] = cell

    def _require_inside(self) -> None:
        if not 0 <= self._row < MAX_ROWS or self._column >= MAX_COLUMNS:
            raise ValueError(f"row {self._row + 1}, column {self._column + 1} lies outside a sheet")

    def _value(self, text: str) -> Any:
        number_format = self._book.number_format(self._cell.get("s", "0"))
        match self._cell.get("t", "n"):
            case "s":
                text = self._book.strings[int(text)]
            case "n":
                if (number := _number(text)) is not None:
                    return Formatted(*number_format.show_number(number))
            case "b":
                truth = text.strip().lower() in ("1", "true")
                return Formatted(truth, "TRUE" if truth else "FALSE")
            case "e":
                return RichValue() if "vm" in self._cell else text
            case "d" if text.strip():
                moment = from_ISO8601(text.strip())
                if not number_format.is_date:
                    return Formatted(moment, as_text(moment))
                epoch = CALENDAR_MAC_1904 if self._book.date1904 else CALENDAR_WINDOWS_1900
                return Formatted(*number_format.show_number(to_excel(moment, epoch)))  # type: ignore[no-untyped-call]
            case _:
                text = markup.decode_escapes(text)
        if not text or number_format.is_general:
            return text or None
        return text if (formatted := number_format.show_text(text)) == text else Formatted(text, formatted)

    def _formula_result(self, attributes: dict[str, str], saved: str, cell: Any) -> Any:
        formula = "".join(self._formula_runs)
        self.formula_columns.add(self._column)
        self.has_nonzero_result |= saved != "0"
        if attributes.get("t") == "array" and "ref" in attributes:
            self.arrays.append(Range.parse(attributes["ref"]))
        # A shared formula is spelled out in its first cell only.
        share = attributes.get("si", "")
        if aggregate := find_aggregate(formula, self._row, self._column) if formula else None:
            self._shared_aggregates[share] = aggregate
        elif share and not formula and (first := self._shared_aggregates.get(share)):
            aggregate = first._replace(column=self._column)
        if aggregate:
            self.aggregates.setdefault(self._row, []).append(aggregate)
        if cell is not None:
            return cell
        is_empty_text = self._has_value and self._cell.get("t", "n") != "n"
        return "" if is_empty_text else Uncalculated(f"={formula}")


def _number(text: str) -> float | None:
    """None for what some programs write though it is no number, such as NaN."""
    try:
        number = float(text)
    except ValueError:
        return None
    if not math.isfinite(number):
        return None
    return int(text) if text.lstrip("-").isdecimal() else number
