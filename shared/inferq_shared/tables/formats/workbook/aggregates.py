"""Recognises the formulas that totals rows hold."""

import re
from typing import NamedTuple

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
