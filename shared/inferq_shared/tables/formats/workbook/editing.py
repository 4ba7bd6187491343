"""Adds the new columns to the user's workbook."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from inferq_shared.errors import InferqError
from inferq_shared.tables.formats.workbook import markup, widening
from inferq_shared.tables.formats.workbook.layout import Layout
from inferq_shared.tables.formats.workbook.new_cells import CellWriter
from inferq_shared.tables.formats.workbook.ranges import MAX_COLUMNS, Range
from inferq_shared.tables.formats.workbook.reading import Sheet
from inferq_shared.tables.formats.workbook.worksheet import Worksheet
from inferq_shared.tables.table import Added


def write(path: Path, sheet: Sheet, added: Added) -> None:
    worksheet, layout = sheet.worksheet, sheet.layout
    columns, header_row = _free_columns(layout, len(added.columns)), layout.header.bottom
    names = widening.column_names(layout.table, added.columns)
    rows: dict[int, list[Any]] = {header_row + 1 + index: cells for index, cells in added.rows.items()}
    edits = widening.widen(worksheet, layout, columns, names)
    writer = CellWriter(worksheet, columns)
    neighbour = max((column for column in layout.header.headings if column < columns.start), default=None)
    style = None if neighbour is None else writer.style_of(layout.header.headings[neighbour])
    edits.setdefault(worksheet.entry.part, []).extend(
        [
            *writer.edits({header_row: names}, style),
            *writer.edits(rows),
            *_dimension(worksheet, [*layout.used, *columns]),
            *_unhide(worksheet, columns),
        ]
    )
    package = worksheet.book.package
    parts = {part: worksheet.root.data if part == worksheet.entry.part else package.read(part) for part in edits}
    package.copy(path, {part: markup.spliced(data, edits[part]) for part, data in parts.items() if edits[part]})


def _free_columns(layout: Layout, count: int) -> range:
    """Right beside the records, where sorting takes them along. Failing that, after the last column with a name."""
    beside = layout.table.cells.right + 1 if layout.table else layout.block.stop
    after = max(layout.header.headings, default=-1) + 1
    for start in (beside, *range(after, MAX_COLUMNS), *range(beside, after)):
        if start + count <= MAX_COLUMNS and layout.used.isdisjoint(columns := range(start, start + count)):
            return columns
    raise InferqError(f"The sheet has no room for {count} more columns. Name a .csv file as the output.")


def _dimension(worksheet: Worksheet, columns: list[int]) -> list[markup.Edit]:
    """Some readers stop at the edge of the stated range, which not every program states correctly."""
    if not (element := worksheet.root.find("dimension")):
        return []
    old = Range(0, 0, 0, 0)
    with suppress(ValueError):
        old = Range.parse(element.attributes.get("ref", ""))
    bottom = max(old.bottom, len(worksheet.cells.rows) - 1)
    return [element.set("ref", Range(old.top, min(old.left, *columns), bottom, max(old.right, *columns)))]


def _unhide(worksheet: Worksheet, columns: range) -> list[markup.Edit]:
    """People hide the empty columns beside a table. Those that get answers are shown again."""
    edits = []
    for span, element in worksheet.column_settings:
        start, stop = max(span.start, columns.start), min(span.stop, columns.stop)
        if start < stop and element.flag("hidden"):
            visible = {"width": "12", **{name: v for name, v in element.attributes.items() if name == "style"}}
            pieces = [
                (span.start, start, element.attributes),
                (start, stop, visible),
                (stop, span.stop, element.attributes),
            ]
            tag = f"{element.prefix}col"
            new = (markup.empty_element(tag, {**rest, "min": a + 1, "max": b}) for a, b, rest in pieces if a < b)
            edits.append(element.replace("".join(new)))
    return edits
