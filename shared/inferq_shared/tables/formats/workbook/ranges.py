"""References such as B2:D9. In this package, rows and columns count from zero."""

import re
from functools import cache
from typing import NamedTuple, Self

from openpyxl.utils import column_index_from_string, get_column_letter

MAX_ROWS = 2**20
MAX_COLUMNS = 2**14
_CORNER = re.compile(r"\$?([A-Za-z]{1,3})?\$?([0-9]+)?")


@cache
def column_index(letters: str) -> int:
    return column_index_from_string(letters) - 1


def column_letters(column: int) -> str:
    return get_column_letter(column + 1)


def cell_name(row: int, column: int) -> str:
    return f"{column_letters(column)}{row + 1}"


class Range(NamedTuple):
    """Its last row and column are included."""

    top: int
    left: int
    bottom: int
    right: int

    @classmethod
    def parse(cls, reference: str) -> Self:
        corners = reference.strip().split(":")
        first, last = _CORNER.fullmatch(corners[0]), _CORNER.fullmatch(corners[-1])
        if not (first and last and first[0] and last[0]):
            raise ValueError(f"{reference!r} is not a range of cells")
        top, bottom = sorted((int(first[2] or 1) - 1, int(last[2] or MAX_ROWS) - 1))
        left, right = sorted((column_index(first[1] or "A"), column_index(last[1] or "XFD")))
        if top < 0 or bottom >= MAX_ROWS or right >= MAX_COLUMNS:
            raise ValueError(f"{reference!r} lies outside a sheet")
        return cls(top, left, bottom, right)

    def __str__(self) -> str:
        return f"{cell_name(self.top, self.left)}:{cell_name(self.bottom, self.right)}"

    @property
    def rows(self) -> range:
        return range(self.top, self.bottom + 1)

    @property
    def columns(self) -> range:
        return range(self.left, self.right + 1)
