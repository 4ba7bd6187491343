"""Puts new cells into a sheet's XML."""

import bisect
import re
from collections.abc import Iterator, Mapping
from typing import Any
from xml.sax.saxutils import escape, quoteattr

from inferq_shared.tables.formats.workbook import markup
from inferq_shared.tables.formats.workbook.cells import RowPlace
from inferq_shared.tables.formats.workbook.ranges import Range, cell_name, column_index
from inferq_shared.tables.formats.workbook.values import cell_text, is_cell_number
from inferq_shared.tables.formats.workbook.worksheet import Worksheet

# It tells a reader which columns a block of rows uses. It is optional, and would now be wrong.
_SPANS = re.compile(rb"""<[^>]*?(\s+spans\s*=\s*(?:"[^"]*"|'[^']*'))""")


class CellWriter:
    """`columns` must hold nothing of the user's but styles."""

    def __init__(self, worksheet: Worksheet, columns: range) -> None:
        self._sheet, self._columns, self._data = worksheet, columns, worksheet.root.data
        self._places = worksheet.cells.places
        self._numbers = sorted(self._places)
        self._column_styles = {
            column: element.attributes.get("style")
            for span, element in worksheet.column_settings
            for column in columns
            if column in span
        }

    def style_of(self, cells: Range) -> str | None:
        cell = _cells_of(self._parse(self._places[cells.top])).get(cells.left)
        return cell.attributes.get("s") if cell else None

    def edits(self, rows: Mapping[int, list[Any]], style: str | None = None) -> Iterator[markup.Edit]:
        """Without a `style`, a cell keeps the look that its place had while it was empty."""
        for row in sorted(rows):
            values = {column: v for column, v in zip(self._columns, rows[row], strict=True) if v is not None}
            if not values:
                continue
            if (place := self._places.get(row)) is None:
                yield from self._new_row(row, values, style)
                continue
            if spans := _SPANS.match(self._data, place.start):
                yield markup.Edit(*spans.span(1), "")
            if place.free_column <= self._columns.start:
                cells = (self._cell(place.prefix, row, column, value, style) for column, value in values.items())
                yield markup.Edit(place.close, place.close, "".join(cells))
            else:
                yield from self._among_cells(self._parse(place), row, values, style)

    def _parse(self, place: RowPlace) -> markup.Element:
        return markup.parse_at(self._data, place.start, place.close)

    def _new_row(self, row: int, values: dict[int, Any], style: str | None) -> Iterator[markup.Edit]:
        """A row that only a merged range reaches may have no element."""
        following = bisect.bisect(self._numbers, row)
        for parent in self._sheet.root.find_all("sheetData"):
            prefix = parent.prefix
            cells = "".join(self._cell(prefix, row, column, value, style) for column, value in values.items())
            text = f'<{prefix}row r="{row + 1}">{cells}</{prefix}row>'
            if following == len(self._numbers):
                yield parent.append(text)
            else:
                start = self._places[self._numbers[following]].start
                yield markup.Edit(start, start, text)

    def _among_cells(
        self, element: markup.Element, row: int, values: dict[int, Any], style: str | None
    ) -> Iterator[markup.Edit]:
        """Cells must be in the order of their columns, one to a column, and before the row's extensions."""
        existing, last = _cells_of(element), ""
        row_style = element.attributes.get("s") if element.flag("customFormat") else None
        for column, value in values.items():
            old = existing.get(column)
            text = self._cell(
                element.prefix, row, column, value, style, old.attributes.get("s", "0") if old else row_style
            )
            later = next((cell for other, cell in existing.items() if other > column), None) or element.find("extLst")
            if old:
                yield old.replace(text)
            elif later:
                yield later.insert_before(text)
            else:
                last += text
        if last:
            yield element.append(last)

    def _cell(
        self, prefix: str, row: int, column: int, value: Any, style: str | None, old_style: str | None = None
    ) -> str:
        is_number = is_cell_number(value)
        if style is None and (style := old_style or self._column_styles.get(column)):
            # A format that was meant for something else would show 0.93 as a date, or hide a text.
            number_format = self._sheet.book.number_format(style)
            suits = number_format.is_general if is_number else number_format.show_text("a") == "a"
            style = style if suits else None
        start = f'<{prefix}c r="{cell_name(row, column)}"' + (f" s={quoteattr(style)}" if style else "")
        if isinstance(value, bool):
            return f'{start} t="b"><{prefix}v>{value:d}</{prefix}v></{prefix}c>'
        if is_number:
            return f"{start}><{prefix}v>{value}</{prefix}v></{prefix}c>"
        # An inline string is never a formula, and leaves the shared strings as they are.
        text = escape(markup.protect_escapes(cell_text(value, row, column)), {"\r": "&#13;"})
        string = f'<{prefix}is><{prefix}t xml:space="preserve">{text}</{prefix}t></{prefix}is>'
        return f'{start} t="inlineStr">{string}</{prefix}c>'


def _cells_of(row: markup.Element) -> dict[int, markup.Element]:
    """By column. A cell without a reference follows the one before it."""
    cells, column = {}, -1
    for cell in row.find_all("c"):
        reference = cell.attributes.get("r")
        column = column_index(reference.rstrip("0123456789")) if reference else column + 1
        cells[column] = cell
    return cells
