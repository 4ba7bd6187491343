"""Tells totals rows from records by their formulas."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from inferq_shared.tables.formats.workbook.ranges import Range

# A call whose first range is on this sheet, as in SUBTOTAL(9,B2:B8), or is a whole column of a table.
_CALL = re.compile(
    r"\b(SUM|SUBTOTAL|AGGREGATE|SUMPRODUCT|SUMIFS?|AVERAGE|COUNTA?|COUNTIFS?|MEDIAN|MIN|MAX)\(\s*(?:[0-9]+\s*,\s*)*"
    r"(?:(\$?[A-Z]{1,3}\$?[0-9]+(?::\$?[A-Z]{1,3}\$?[0-9]+)?)|[\w.]*\[[^\[\]@#]+\])\s*[,)]",
    re.IGNORECASE,
)
_ROW = re.compile(r"(?<![\w.])\$?[A-Z]{1,3}\$?([0-9]+)\b(?!\()")
# As in MAX(A$1:A8)+1, which numbers the records.
_ROW_COUNTER = re.compile(r"\)\s*\+\s*1\b")
_LABEL = re.compile(r"\s*(grand |sub-?)?totals?\W*", re.IGNORECASE)


class Aggregate(NamedTuple):
    """A formula that sums, counts or averages rows above it."""

    column: int
    is_sum: bool
    in_own_column: bool
    # The first row that it covers.
    top: int
    # How far below the last of them it stands. The same in each row of a formula that was filled down.
    distance: int


def find_aggregate(formula: str, row: int, column: int) -> Aggregate | None:
    if not (call := _CALL.search(formula)) or _ROW_COUNTER.search(formula):
        return None
    is_sum = call[1].upper() in ("SUM", "SUBTOTAL")
    # A formula that reads its own row, such as a share of the total, belongs to a record.
    if "@" in formula or "#This Row" in formula or str(row + 1) in _ROW.findall(formula):
        return None
    if not call[2]:
        return Aggregate(column, is_sum, False, 0, 0)
    try:
        cells = Range.parse(call[2])
    except ValueError:
        return None
    if cells.bottom >= row:
        return None
    return Aggregate(column, is_sum, cells.left == cells.right == column, cells.top, row - cells.bottom)


def totals_rows(
    rows: Sequence[Sequence[Any]], aggregates: Mapping[int, list[Aggregate]], body: range, columns: Collection[int]
) -> set[int]:
    """`columns` are the table's. A sum beside the table does not make a record a totals row."""
    totals, at_end = set(), True
    for row in reversed(body):
        found = aggregates.get(row, [])
        if found and not any(isinstance(cell, str) and _LABEL.fullmatch(cell) for cell in rows[row]):
            found = [aggregate for aggregate in found if aggregate.column in columns]
        # A sum of its own column is a total or a subtotal wherever it stands.
        is_total = any(aggregate.is_sum and aggregate.in_own_column for aggregate in found)
        if found and at_end and not is_total:
            # Any other must cover the whole table, and not continue a column of running totals.
            running = {(above.column, above.distance) for above in aggregates.get(row - 1, [])}
            is_total = any(each.top <= body.start and (each.column, each.distance) not in running for each in found)
        if is_total and row > body.start:
            totals.add(row)
        elif at_end and any(cell and column in columns for column, cell in enumerate(rows[row])):
            at_end = False
    return totals
