"""Takes the new columns into an Excel table or a sheet's filter, so that sorting keeps rows with their answers."""

import logging
import re
from collections.abc import Iterable, Iterator
from xml.sax.saxutils import escape

from inferq_shared.tables.formats.workbook import markup
from inferq_shared.tables.formats.workbook.layout import Layout
from inferq_shared.tables.formats.workbook.ranges import Range, column_letters
from inferq_shared.tables.formats.workbook.worksheet import ExcelTable, Worksheet
from inferq_shared.tables.table import new_columns

log = logging.getLogger(__name__)

# Excel allows 255 UTF-16 units, and a name that is taken gets a number.
_MAX_NAME_UNITS = 245
_NOT_IN_A_NAME = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")
_LAST_COLUMN = re.compile(r"(?<=:)(\$?)[A-Z]{1,3}(?=\$?[0-9]*\s*$)")
_ONE_CELL = re.compile(r"(?<=!)\$?[A-Z]{1,3}(\$?[0-9]+)\s*$")


def column_names(table: ExcelTable | None, names: list[str]) -> list[str]:
    """Excel calls a file corrupt unless a table's column names are short, unique and equal to its header's cells."""
    if not table:
        return names
    existing = [element.attributes.get("name", "") for element in table.root.find_all("tableColumns", "tableColumn")]
    plain = (_NOT_IN_A_NAME.sub(" ", name).strip() or "column" for name in names)
    short = [name.encode("utf-16-le")[: 2 * _MAX_NAME_UNITS].decode("utf-16-le", "ignore") for name in plain]
    return new_columns(short, list(map(markup.decode_escapes, existing)))


def _filter_of(sheet: Worksheet, layout: Layout) -> Range | None:
    """The sheet's filter, if it is over the records."""
    cells = sheet.filter
    if cells and cells.top < layout.end and cells.left < layout.block.stop:
        return cells if cells.right >= layout.block.start else None
    return None


def widen(sheet: Worksheet, layout: Layout, columns: range, names: list[str]) -> dict[str, list[markup.Edit]]:
    """The edits to each part."""
    if table := layout.table:
        if columns.start == table.cells.right + 1:
            return _widen_table(table, columns, names)
    elif (cells := _filter_of(sheet, layout)) is None or cells.right >= columns[-1]:
        return {}
    elif _may_widen(sheet, layout, range(cells.right + 1, columns.stop), columns):
        return {
            sheet.entry.part: list(_widen_sorting(sheet.root, cells.right, columns[-1])),
            sheet.book.part: list(_widen_filter_name(sheet, columns[-1])),
        }
    kind = "table" if layout.table else "filter"
    log.warning(
        f"The columns beside the {kind} are in use, so the answers are outside it, from column "
        f"{column_letters(columns.start)} on. Sorting the {kind} will not move them with their rows."
    )
    return {}


def _may_widen(sheet: Worksheet, layout: Layout, gained: range, columns: range) -> bool:
    """A filter may take in columns that touch it, but not something else that stands apart, and never a table."""
    if any(table.cells.left in gained and table.cells.bottom >= layout.header.bottom for table in sheet.tables):
        return False
    return all(column in layout.used or column in columns for column in gained)


def _widen_table(table: ExcelTable, columns: range, names: list[str]) -> dict[str, list[markup.Edit]]:
    existing = table.root.find_all("tableColumns", "tableColumn")
    ids = _new_ids(existing, len(names))
    new: list[dict[str, object]] = [
        {"id": number, "name": markup.protect_escapes(name)} for number, name in zip(ids, names, strict=True)
    ]
    edits = {}
    if table.query:
        part, root = table.query
        edits[part] = list(_add_query_fields(root, new))
    edits[table.part] = [
        table.root.set("ref", table.cells._replace(right=columns[-1])),
        *_widen_sorting(table.root, table.cells.right, columns[-1]),
        *(edit for parent in table.root.find_all("tableColumns") for edit in _extend(parent, "tableColumn", new)),
    ]
    return edits


def _add_query_fields(root: markup.Element, columns: list[dict[str, object]]) -> Iterator[markup.Edit]:
    """Each column of a query's table needs a field, which says that a refresh does not fill it. Links `columns` too."""
    for refresh in root.find_all("queryTableRefresh"):
        for parent in refresh.find_all("queryTableFields"):
            ids = _new_ids(parent.find_all("queryTableField"), len(columns), _integer(refresh, "nextId"))
            fields: list[dict[str, object]] = []
            for number, column in zip(ids, columns, strict=True):
                column.update(uniqueName=column["id"], queryTableFieldId=number)
                fields.append({"id": number, "dataBound": 0, "tableColumnId": column["id"]})
            yield refresh.set("nextId", ids.stop)
            yield refresh.set("unboundColumnsRight", _integer(refresh, "unboundColumnsRight") + len(columns))
            yield from _extend(parent, "queryTableField", fields)


def _extend(parent: markup.Element, name: str, children: list[dict[str, object]]) -> Iterator[markup.Edit]:
    yield parent.set("count", len(parent.find_all(name)) + len(children))
    yield parent.append("".join(markup.empty_element(parent.prefix + name, child) for child in children))


def _new_ids(existing: Iterable[markup.Element], count: int, least: int = 1) -> range:
    first = max([least, *(_integer(element, "id") + 1 for element in existing)])
    return range(first, first + count)


def _integer(element: markup.Element, name: str) -> int:
    text = element.attributes.get(name, "")
    return int(text) if text.isdecimal() else 0


def _widen_sorting(root: markup.Element, old_right: int, right: int) -> Iterator[markup.Edit]:
    """The filter, and the last sort, which Reapply repeats over its own range."""
    for path in (["autoFilter"], ["sortState"], ["autoFilter", "sortState"]):
        for element in root.find_all(*path):
            try:
                cells = Range.parse(element.attributes.get("ref", ""))
            except ValueError:
                continue
            if cells.right == old_right:
                yield element.set("ref", cells._replace(right=right))


def _widen_filter_name(sheet: Worksheet, right: int) -> Iterator[markup.Edit]:
    letters = column_letters(right)
    for element in sheet.book.root.find_all("definedNames", "definedName"):
        is_filter = element.attributes.get("name", "").lower().removeprefix("_xlnm.") == "_filterdatabase"
        if is_filter and element.text and element.attributes.get("localSheetId") == str(sheet.entry.position):
            text = _ONE_CELL.sub(r"\g<0>:$A\1", element.text)
            yield element.replace_text(escape(_LAST_COLUMN.sub(rf"\g<1>{letters}", text)))
