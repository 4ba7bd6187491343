"""What a cell can hold of a value."""

import logging
import math
import re
from decimal import Decimal
from typing import Any

from inferq_shared.tables.formats.workbook.ranges import cell_name
from inferq_shared.tables.table import as_text

log = logging.getLogger(__name__)

_MAX_CELL_CHARS = 32_767
_CUT_MARK = f"… [cut: a cell holds {_MAX_CELL_CHARS:,} characters]"
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
# Excel keeps 15 digits of a number.
_MAX_EXACT_NUMBER = 10**15


def is_cell_number(value: Any) -> bool:
    """True for a bool too. Any other number is written as text, which keeps its digits."""
    finite = isinstance(value, int) or (isinstance(value, float | Decimal) and math.isfinite(value))
    return finite and abs(value) < _MAX_EXACT_NUMBER


def cell_text(value: Any, row: int, column: int) -> str:
    text = _NOT_XML.sub("\ufffd", as_text(value))
    # Excel counts UTF-16 units.
    if len(units := text.encode("utf-16-le")) > 2 * _MAX_CELL_CHARS:
        text = units[: 2 * (_MAX_CELL_CHARS - len(_CUT_MARK))].decode("utf-16-le", "ignore") + _CUT_MARK
        name = cell_name(row, column)
        log.warning(f"The text in {name} is too long for a cell, and was cut. A .csv output holds any length.")
    return text
