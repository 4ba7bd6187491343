"""Tells totals rows from records."""

import math
import re
from collections.abc import Collection
from typing import Any

from inferq_shared.tables.formats.workbook.cells import Cells, Formatted

_LABEL = re.compile(r"\s*(grand |sub-?)?totals?\W*", re.IGNORECASE)


def totals_rows(cells: Cells, body: range, columns: Collection[int]) -> set[int]:
    """`columns` are the table's. A sum beside the table does not make a record a totals row."""
    totals, at_end = set(), True
    for row in reversed(body[1:]):
        found = cells.aggregates.get(row, [])
        if not found and not at_end:
            continue
        labelled = any(isinstance(cell, str) and _LABEL.fullmatch(cell) for cell in cells.rows[row])
        found = [aggregate for aggregate in found if labelled or aggregate.column in columns]
        # A sum of its own column is a total or a subtotal wherever it stands.
        is_total = any(aggregate.is_sum and aggregate.in_own_column for aggregate in found)
        if at_end and not is_total:
            # Any other formula must cover the whole table, and not continue a column of running totals.
            running = {(above.column, above.distance) for above in cells.aggregates.get(row - 1, [])}
            is_total = any(each.top <= body.start and (each.column, each.distance) not in running for each in found)
        if is_total:
            totals.add(row)
        elif at_end and any(cell and column in columns for column, cell in enumerate(cells.rows[row])):
            at_end = False
            if labelled and _adds_up(cells.rows[body.start : row], cells.rows[row]):
                totals.add(row)
    return totals


def _adds_up(records: list[list[Any]], last: list[Any]) -> bool:
    """An exported report has its totals as plain numbers, perhaps rounded to cents."""
    for column, total in enumerate(map(_quantity, last)):
        if total:
            above = sum(_quantity(record[column]) for record in records if column < len(record))
            if math.isclose(total, above, abs_tol=0.005):
                return True
    return False


def _quantity(cell: Any) -> float:
    return float(cell.value) if type(cell) is Formatted and type(cell.value) in (int, float) else 0
