"""One sheet, with its cells and the ranges that are laid over them."""

from typing import NamedTuple

from inferq_shared.tables.formats.workbook import markup
from inferq_shared.tables.formats.workbook.book import Book, SheetEntry
from inferq_shared.tables.formats.workbook.cells import Cells
from inferq_shared.tables.formats.workbook.ranges import Range


class ExcelTable(NamedTuple):
    """What Insert > Table makes."""

    part: str
    root: markup.Element
    cells: Range
    # The rows of records: without the header and the totals row.
    body: range
    # Where Power Query or a database fills the table: the part that lists its fields, and that part's root.
    query: tuple[str, markup.Element] | None


class Worksheet:
    """Everything that the output needs is parsed here, so that a damaged file is refused before any row is sent."""

    def __init__(self, book: Book, entry: SheetEntry) -> None:
        self.book, self.entry = book, entry
        self.cells = Cells(book)
        self.root = markup.parse(book.package.read(entry.part), self.cells)
        self.merges = [_range_of(element) for element in self.root.find_all("mergeCells", "mergeCell")]
        self.tables = [self._table(part) for part in book.package.related(entry.part, "table")]
        self.filter = next((_range_of(e) for e in self.root.find_all("autoFilter") if e.attributes.get("ref")), None)
        sparklines = self.root.find_all("extLst", "ext", "sparklineGroups", "sparklineGroup", "sparklines", "sparkline")
        self.sparklines = [Range.parse(place.text) for line in sparklines for place in line.find_all("sqref")]
        # The <col> elements, each with the columns that it describes.
        self.column_settings = [
            (range(int(element.attributes["min"]) - 1, int(element.attributes["max"])), element)
            for element in self.root.find_all("cols", "col")
        ]

    def table_under(self, header_row: int, column: int) -> ExcelTable | None:
        tables = (table for table in self.tables if table.body.start == header_row + 1)
        return next((table for table in tables if column in table.cells.columns), None)

    def _table(self, part: str) -> ExcelTable:
        package = self.book.package
        root = markup.parse(package.read(part))
        cells = _range_of(root)
        first = cells.top + int(root.attributes.get("headerRowCount", 1))
        body = range(first, cells.bottom + 1 - int(root.attributes.get("totalsRowCount", 0)))
        queries = ((query, markup.parse(package.read(query))) for query in package.related(part, "queryTable"))
        return ExcelTable(part, root, cells, body, next(queries, None))


def _range_of(element: markup.Element) -> Range:
    return Range.parse(element.attributes["ref"])
