"""Excel workbooks.

A sheet is read from its XML, and the new columns are spliced into that XML. A library that loads a workbook and saves
it again drops whatever it has no model for.
"""

from pathlib import Path

from inferq_shared.tables.formats.workbook import editing, new_book
from inferq_shared.tables.formats.workbook.cells import Uncalculated
from inferq_shared.tables.formats.workbook.ranges import MAX_ROWS
from inferq_shared.tables.formats.workbook.reading import Sheet, read
from inferq_shared.tables.table import Added, Table

__all__ = ["MAX_ROWS", "Sheet", "Uncalculated", "read", "write"]


def write(path: Path, table: Table, added: Added) -> None:
    if isinstance(table, Sheet):
        editing.write(path, table, added)
    else:
        new_book.write(path, table, added)
