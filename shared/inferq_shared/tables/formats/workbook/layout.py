"""Which of a sheet's rows are records, and which of its columns are in use."""

from typing import Any, NamedTuple

from inferq_shared.tables.formats.workbook.cells import require_few_cells
from inferq_shared.tables.formats.workbook.header import Header
from inferq_shared.tables.formats.workbook.totals import totals_rows
from inferq_shared.tables.formats.workbook.worksheet import ExcelTable, Worksheet

# Rows that hold nothing but part of a merged range may be missing from the XML.
_MAX_OVERHANG_ROWS = 100


class Layout(NamedTuple):
    header: Header
    # The Excel table that holds the prompt's columns.
    table: ExcelTable | None
    # The first row that lies below the records and their totals.
    end: int
    totals: set[int]
    # The columns that hold anything between the header and `end`.
    used: set[int]
    # The unbroken run of those around the prompt's columns.
    block: range


def lay_out(sheet: Worksheet, header: Header) -> Layout:
    """Also gives the value of each merged range to the cells that it covers."""
    _fill_merges(sheet, header)
    rows = sheet.cells.rows
    anchors = header.asked or list(header.headings)[:1] or [0]
    table = next(filter(None, (sheet.table_under(header.bottom, column) for column in anchors)), None)
    end = max(_end_of(table, rows, anchors) if table else len(rows), header.bottom + 1)
    used = {column for row in rows[header.bottom : end] for column, cell in enumerate(row) if cell is not None}
    used.update(header.headings)
    tables = (other.cells for other in sheet.tables)
    for cells in {*sheet.merges, *sheet.sparklines, *sheet.cells.arrays, *tables}:
        if cells.top < end and cells.bottom >= header.bottom:
            used.update(cells.columns)
    left, right = min(anchors), max(anchors)
    while left - 1 in used:
        left -= 1
    while right + 1 in used:
        right += 1
    block = range(left, right + 1)
    body = range(header.bottom + 1, min(end, len(rows)))
    totals = totals_rows(sheet.cells, body, table.cells.columns if table else block)
    if table:
        totals.update(range(table.body.stop, table.cells.bottom + 1))
    return Layout(header, table, end, totals, used, block)


def _end_of(table: ExcelTable, rows: list[list[Any]], anchors: list[int]) -> int:
    """Rows that touch a table without totals count too: not every program extends a table when it adds to it."""
    end = table.cells.bottom + 1
    if table.body.stop == end:
        columns = {*table.cells.columns, *anchors}
        while end < len(rows) and any(cell and column in columns for column, cell in enumerate(rows[end])):
            end += 1
    return end


def _fill_merges(sheet: Worksheet, header: Header) -> None:
    rows, last_row, added = sheet.cells.rows, max(sheet.cells.places, default=0), 0
    first_named, last_named = min(header.headings, default=0), max(header.headings, default=0)
    for merge in sheet.merges:
        if not header.bottom < merge.top < len(rows):
            continue
        cell = rows[merge.top][merge.left] if merge.left < len(rows[merge.top]) else None
        # A line that runs across from the first column, or a block over them all, is a caption or a note.
        across = merge.left > first_named or (len(merge.rows) > 1 and merge.right < last_named)
        cells = [cell, *(cell if across and column in header.headings else None for column in merge.columns[1:])]
        while len(cells) > 1 and cells[-1] is None:
            cells.pop()
        # A range that was merged down to the sheet's end does not stand for a million records.
        bottom = merge.bottom if merge.bottom <= last_row + _MAX_OVERHANG_ROWS else last_row
        for number in range(merge.top, bottom + 1):
            if number == len(rows):
                rows.append([])
            row = rows[number]
            # What a merged range hides is cleared, since the user does not see it.
            hidden = slice(merge.left, merge.right + 1)
            row[hidden] = [None] * len(row[hidden])
            added += (missing := max(0, merge.left + len(cells) - len(row)))
            require_few_cells(added)
            row += [None] * missing
            row[merge.left : merge.left + len(cells)] = cells
