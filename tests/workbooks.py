"""Makes workbooks for tests, runs `inferq batch` on them with given answers, and checks what comes back."""

import json
import re
import zipfile
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

import openpyxl
import xlsxwriter
from openpyxl.utils import coordinate_to_tuple, range_boundaries
from openpyxl.utils.escape import unescape

from inferq_shared.tables.formats import workbook
from inferq_shared.tables.options import BatchOptions
from inferq_shared.tables.rows import Rows
from inferq_shared.tables.table import Added

SOURCE, OUTPUT = Path("in.xlsx"), Path("out.xlsx")
SHEET = "xl/worksheets/sheet1.xml"
TABLE = "xl/tables/table1.xml"
REVIEWS = [["city", "review"], ["Oslo", "Fine"], ["Rome", "Bad"]]


@contextmanager
def made(*rows, **options):
    """Writes SOURCE. Gives the workbook and its first sheet, to add more to."""
    with xlsxwriter.Workbook(SOURCE, options) as book:
        sheet = book.add_worksheet("Data")
        for number, row in enumerate(rows):
            sheet.write_row(number, 0, row)
        yield book, sheet


def make(*rows, merges=()):
    with made(*rows) as (_, sheet):
        for cells in merges:
            column, row, *_ = range_boundaries(cells)
            sheet.merge_range(cells, rows[row - 1][column - 1])


def add_table(sheet, cells, names, **options):
    sheet.add_table(cells, {"columns": [{"header": name} for name in names], **options})


def parts(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def save(contents, path=SOURCE):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in contents.items():
            archive.writestr(name, data)


def rewrite(part, pattern, replacement):
    """Respells a part of SOURCE as another program would."""
    contents = parts(SOURCE)
    contents[part], count = re.subn(pattern, replacement, contents[part].decode(), flags=re.DOTALL)
    assert count, f"{pattern} is not in {part}"
    save(contents)


def batch(prompt="{review}", source=SOURCE, output=OUTPUT, **options):
    return Rows(BatchOptions(Path(source), Path(output), prompt, **options))


def prompts(prompt="{review}", source=SOURCE, **options):
    lines = (json.loads(request.line()) for request in batch(prompt, source, **options).requests())
    return [line["body"]["messages"][-1]["content"] for line in lines]


def answer(prompt="{review}", source=SOURCE, output=OUTPUT):
    """Each answer is its prompt in capitals."""

    def record_of(request):
        text = json.loads(request.line())["body"]["messages"][-1]["content"].upper()
        body = {"choices": [{"finish_reason": "stop", "message": {"content": text}}]}
        return json.dumps({"error": None, "response": {"body": body}})

    batch(prompt, source, output).write(Path(output), record_of)
    if Path(output).suffix == ".xlsx":
        require_valid(output)


def add(columns, *rows):
    workbook.write(OUTPUT, workbook.read(SOURCE, ["review"], None), Added(columns, dict(enumerate(rows))))
    require_valid(OUTPUT)


def values(path=OUTPUT):
    """As another reader sees them."""
    return [list(row) for row in openpyxl.load_workbook(path, data_only=True).worksheets[0].values]


def changed_parts():
    before, after = parts(SOURCE), parts(OUTPUT)
    assert list(before) == list(after)
    return {name for name in before if before[name] != after[name]}


def xml(part, path=OUTPUT):
    return ElementTree.fromstring(parts(path)[part])


def require_valid(path):
    """The rules whose breach makes Excel offer to repair a file."""
    contents = parts(path)
    roots = {name: ElementTree.fromstring(data) for name, data in contents.items() if name.endswith(".xml")}
    namespace = roots[SHEET].tag.removesuffix("worksheet")
    last_row = 0
    for row in roots[SHEET].find("{*}sheetData"):
        assert all(element.tag.startswith(namespace) for element in row.iter())
        assert re.fullmatch("(c)*(extLst)?", "".join(child.tag.removeprefix(namespace) for child in row))
        number, last_column = int(row.get("r", last_row + 1)), 0
        assert number > last_row
        for cell in row.findall("{*}c"):
            place = coordinate_to_tuple(cell.get("r")) if cell.get("r") else (number, last_column + 1)
            assert place[0] == number and place[1] > last_column
            last_column = place[1]
        last_row = number
    for table in (root for name, root in roots.items() if name.startswith("xl/tables/")):
        left, top, right, _ = range_boundaries(table.get("ref"))
        columns = table.find("{*}tableColumns")
        names = [unescape(column.get("name")) for column in columns]
        assert int(columns.get("count")) == len({column.get("id") for column in columns}) == right - left + 1
        assert len({name.lower() for name in names}) == len(names) and max(map(len, names)) <= 255
        if table.get("headerRowCount") != "0":
            assert names == [unescape(text) for text in values(path)[top - 1][left - 1 : right]]
