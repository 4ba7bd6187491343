"""The user's workbook comes back whole, with the new columns."""

import datetime
import io
import re
from decimal import Decimal

import openpyxl
import pytest
from PIL import Image

from inferq_shared.errors import InferqError
from inferq_shared.tables.formats import workbook
from inferq_shared.tables.table import Added, Table
from workbooks import (
    OUTPUT,
    REVIEWS,
    SHEET,
    SOURCE,
    TABLE,
    add,
    add_table,
    answer,
    changed_parts,
    made,
    make,
    parts,
    prompts,
    rewrite,
    save,
    values,
    xml,
)

# openpyxl, which checks the outputs, says so of every sparkline.
pytestmark = pytest.mark.filterwarnings("ignore:.*extension is not supported")

ANSWERED = [["city", "review", "answer", "error"], ["Oslo", "Fine", "FINE", None], ["Rome", "Bad", "BAD", None]]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_all_but_the_new_cells_stays_byte_for_byte():
    Image.new("RGB", (4, 4), "red").save(picture := io.BytesIO(), "png")
    with made(["photo", "review", "n", "done", "trend"], [None, "Fine", 1]) as (book, sheet):
        book.add_worksheet("Lists").write_column("A1", ["open", "closed"])
        sheet.embed_image("A2", "red.png", {"image_data": picture})
        sheet.insert_checkbox("D2", True)
        sheet.add_sparkline("E2", {"range": "Data!C2:C2"})
        sheet.data_validation("B2:B9", {"validate": "list", "source": "=Lists!$A$1:$A$2"})
        sheet.write_comment("B2", "Check this")
        sheet.insert_textbox("J9", "A shape")
        chart = book.add_chart({"type": "bar"})
        chart.add_series({"values": "=Data!$C$2:$C$2"})
        sheet.insert_chart("J2", chart)
    answer()
    assert [row[5:] for row in values()] == [["answer", "error"], ["FINE", None]]
    assert changed_parts() == {SHEET}
    expected = rb'<c r="[FG]\d" t="inlineStr">.*?</c>| spans="[^"]*"|<dimension[^>]*>'
    assert re.sub(expected, b"", parts(OUTPUT)[SHEET]) == re.sub(expected, b"", parts(SOURCE)[SHEET])
    assert xml(SHEET).find("{*}dimension").get("ref") == "A1:G2"


def test_formulas_keep_their_results_for_a_second_run():
    with made(["city", "review"], ["Oslo"], ["Rome"]) as (_, sheet):
        sheet.write_formula("B2", '=A2&" was fine"', None, "Oslo was fine")
        sheet.write_formula("B3", "=shared", None, "Rome was fine")
    rewrite(SHEET, "<f>A2", '<f t="shared" ref="B2:B3" si="0">A2')
    rewrite(SHEET, "<f>shared</f>", '<f t="shared" si="0"/>')
    answer()
    answer("{review}!", OUTPUT, "again.xlsx")
    assert values("again.xlsx")[0][2:] == ["answer", "error", "answer_2", "error_2"]
    assert values("again.xlsx")[2] == ["Rome", "Rome was fine", "ROME WAS FINE", None, "ROME WAS FINE!", None]


def test_a_table_takes_in_the_answers_and_its_totals_row_gets_none():
    with made(*REVIEWS) as (_, sheet):
        columns = [{"header": "city", "total_string": "Total"}, {"header": "review", "total_function": "count"}]
        sheet.add_table("A1:B4", {"columns": columns, "total_row": True})
    rewrite(TABLE, "<tableColumns", '<sortState ref="A2:B3"><sortCondition ref="A2:A3"/></sortState><tableColumns')
    answer()
    assert values() == [*ANSWERED, ["Total", 0, None, None]]
    assert [element.get("ref") for element in xml(TABLE).iter() if element.get("ref")] == [
        *("A1:D4", "A1:D3", "A2:D3", "A2:A3")
    ]
    assert changed_parts() == {SHEET, TABLE}
    answer("{answer}", OUTPUT, "again.xlsx")
    assert xml(TABLE, "again.xlsx").get("ref") == "A1:F4"


def test_a_table_without_a_header_row_of_its_own_is_widened():
    with made(*REVIEWS) as (_, sheet):
        sheet.add_table("A2:B3", {"header_row": False})
    answer()
    assert (values(), xml(TABLE).get("ref")) == (ANSWERED, "A2:D3")


def test_a_tables_new_column_names_are_ones_that_excel_accepts():
    with made(*REVIEWS) as (_, sheet):
        add_table(sheet, "A1:B3", REVIEWS[0])
    add(["CITY", 'a\n"<&', "_x0041_", "x" * 300, "x" * 301, ""], [1] * 6)
    names = workbook.read(OUTPUT, ["review"], None).columns[2:]
    assert names == ["CITY_2", 'a "<&', "_x0041_", "x" * 245, "x" * 245 + "_2", "column"]


def test_a_querys_table_gets_fields_that_a_refresh_leaves_alone():
    with made(*REVIEWS) as (_, sheet):
        add_table(sheet, "A1:B3", REVIEWS[0])
    query, kind = "xl/queryTables/queryTable1.xml", "http://example.invalid/relationships/queryTable"
    fields = '<queryTableField id="1" tableColumnId="1"/><queryTableField id="4" tableColumnId="2"/>'
    refresh = (
        f'<queryTableRefresh nextId="7"><queryTableFields count="2">{fields}</queryTableFields></queryTableRefresh>'
    )
    link = f'<Relationships><Relationship Id="r" Type="{kind}" Target="/{query}"/></Relationships>'
    save(parts(SOURCE) | {query: f"<queryTable>{refresh}</queryTable>", "xl/tables/_rels/table1.xml.rels": link})
    answer()
    assert xml(query)[0].attrib == {"nextId": "9", "unboundColumnsRight": "2"}
    assert xml(query)[0][0][3].attrib == {"id": "8", "dataBound": "0", "tableColumnId": "4"}
    assert xml(TABLE).find("{*}tableColumns")[3].get("queryTableFieldId") == "8"


def test_of_two_tables_side_by_side_the_prompts_is_widened():
    with made(*REVIEWS) as (_, sheet):
        add_table(sheet, "A1:B3", REVIEWS[0])
        add_table(sheet, "F1:G5", ["code", "meaning"], data=[[n, "x"] for n in range(4)])
    answer()
    assert [row[:4] for row in values()] == [*ANSWERED, [None] * 4, [None] * 4]
    assert changed_parts() == {SHEET, TABLE}


def test_a_table_with_no_room_beside_it_stays_as_it_is_and_the_user_is_told(caplog):
    with made(*REVIEWS) as (_, sheet):
        add_table(sheet, "A1:B3", REVIEWS[0])
        sheet.write("D3", "mine")
    answer()
    assert values()[2] == ["Rome", "Bad", None, "mine", "BAD", None]
    assert changed_parts() == {SHEET}
    assert "outside it, from column E on" in caplog.text


@pytest.mark.parametrize(
    ("before", "after"),
    [("A1:B3", "$A$1:$D$3"), ("A1:A3", "$A$1:$D$3"), ("A1:A1", "$A$1:$D$1"), ("A1:H9", "$A$1:$H$9")],
)
def test_a_sheets_filter_and_its_name_take_in_the_answers(before, after):
    with made(*REVIEWS) as (book, sheet):
        sheet.autofilter(before)
        book.add_worksheet("R&D").autofilter("A1:B3")
    answer()
    assert xml(SHEET).find("{*}autoFilter").get("ref") == after.replace("$", "")
    names = [name.text for name in xml("xl/workbook.xml").find("{*}definedNames")]
    assert names == [f"Data!{after}", "'R&D'!$A$1:$B$3"]


def test_a_filter_does_not_take_in_what_stands_apart_from_it(caplog):
    with made(["city", "review", None, "Notes"], *REVIEWS[1:]) as (_, sheet):
        sheet.autofilter("A1:B3")
    answer()
    assert xml(SHEET).find("{*}autoFilter").get("ref") == "A1:B3"
    assert "outside it" in caplog.text


@pytest.mark.parametrize(
    ("occupy", "first"),
    [
        (lambda sheet: sheet.write("C3", " "), "D"),
        (lambda sheet: sheet.write("D2", 0), "E"),
        (lambda sheet: sheet.write_formula("C2", '=""', None, ""), "D"),
        (lambda sheet: sheet.merge_range("C2:E3", ""), "F"),
        (lambda sheet: sheet.add_sparkline("C2", {"range": "Data!A2:B2"}), "D"),
        (lambda sheet: sheet.write("H1", "Updated in May"), "C"),
        (lambda sheet: sheet.write("XFD2", "stray"), "C"),
    ],
)
def test_the_answers_go_into_the_first_columns_that_hold_nothing(occupy, first):
    with made(*REVIEWS) as (_, sheet):
        occupy(sheet)
    answer()
    before, after = (openpyxl.load_workbook(path).active for path in (SOURCE, OUTPUT))
    assert [cell.value for cell in after[first]] == ["answer", "FINE", "BAD"]
    assert all(after[cell.coordinate].value == cell.value for row in before for cell in row if cell.value is not None)


def test_a_full_sheet_is_refused():
    make(["review", *range(2**14 - 2)], ["Fine"])
    with pytest.raises(InferqError, match="no room for 2 more columns"):
        answer()


def test_new_headers_look_like_their_neighbour_and_answers_keep_the_look_of_their_place():
    with made(*REVIEWS, ["Bern", "Good"]) as (book, sheet):
        italic = book.add_format({"italic": True})
        sheet.write("B1", "review", book.add_format({"bold": True}))
        sheet.write_row("C1", [None] * 4, italic)
        sheet.write_blank("C2", None, italic)
        sheet.write_blank("D2", None, book.add_format({"num_format": "d mmm"}))
        sheet.write_blank("F2", None, italic)
        sheet.set_row(2, None, italic)
        sheet.set_column("C:C", None, italic)
    add(["answer", "confidence", "error"], ["a", 0.5, "e"], ["b", 1, None], ["c", 1, None])
    sheet = openpyxl.load_workbook(OUTPUT).active
    assert [cell.font.b for cell in sheet[1]] == [False, True, True, True, True, False]
    assert all(sheet[name].font.i for name in ("C2", "F2", "D3", "C4"))
    assert [cell.value for cell in sheet[2]] == ["Oslo", "Fine", "a", 0.5, "e", None]


def test_hidden_columns_that_get_answers_are_shown():
    with made(*REVIEWS) as (_, sheet):
        sheet.set_column("C:XFD", None, None, {"hidden": True})
    answer()
    columns = [(column.get("min"), column.get("max"), column.get("hidden")) for column in xml(SHEET).find("{*}cols")]
    assert columns == [("3", "4", None), ("5", "16384", "1")]


def prefixed(text):
    return re.sub("<(/?)(?=[a-z])", r"<\1x:", text).replace("xmlns=", "xmlns:x=")


@pytest.mark.parametrize(
    "respell",
    [
        prefixed,
        lambda text: re.sub(r' r="[A-Z]*\d+"', "", text),
        lambda text: re.sub(r'(?<=<row) r="\d+"', "", text),
        lambda text: text.replace("><", ">\r\n  <").replace('"', "'"),
        lambda text: text.replace("</row>", '<extLst><ext uri="a>b"/></extLst></row>'),
        lambda text: text.replace("</row>", "<c/><c></c><c/><!-- </row> --></row >"),
        lambda text: re.sub(r'<dimension ref="[^"]*"', '<dimension ref="A1"', text),
        lambda text: text.replace("UTF-8", "UTF-16").encode("utf-16"),
        lambda text: "\ufeff" + text,
    ],
)
def test_xml_as_other_programs_write_it_gives_the_same_output(respell):
    with made(*REVIEWS) as (_, sheet):
        add_table(sheet, "A1:B3", REVIEWS[0])
    contents = parts(SOURCE)
    respelled = (SHEET, TABLE, "xl/workbook.xml", "xl/sharedStrings.xml")
    save(contents | {name: respell(contents[name].decode()) for name in respelled})
    answer()
    assert [row[:4] for row in values()] == ANSWERED
    assert (xml(TABLE).get("ref"), xml(SHEET).find("{*}dimension").get("ref")) == ("A1:D3", "A1:D3")


def test_a_strict_workbook_stays_strict():
    make(*REVIEWS)
    usual, strict = rb"schemas.openxmlformats.org/(spreadsheetml|officeDocument)/2006", rb"purl.oclc.org/ooxml/\1"
    save({name: re.sub(usual, strict, data) for name, data in parts(SOURCE).items()})
    answer()
    assert prompts("{review} {answer}", OUTPUT) == ["Fine FINE", "Bad BAD"]
    assert xml(SHEET).tag == "{http://purl.oclc.org/ooxml/spreadsheetml/main}worksheet"


@pytest.mark.parametrize("row", ["", '<row r="3"/>', '<row r="3" spans="1:2"></row>'])
def test_a_row_that_only_a_merged_range_reaches_gets_its_answer(row):
    make(["review"], ["Fine"], [], ["Bad"], merges=["A2:A3", "A4:A5"])
    rewrite(SHEET, '(?=<row r="4")', row)
    answer()
    assert [cells[1] for cells in values()] == ["answer", "FINE", "FINE", "BAD", "BAD"]


def test_answers_are_text_or_numbers_and_never_formulas(caplog):
    make(*REVIEWS)
    texts = ["=1+1", "#N/A", "007", " a\r\n<b>&", "_x0041_x0042_"]
    answers = [*texts, 0.93, Decimal("1.10"), True, 10**20, float("nan"), ["é"], "a\x00\ud83d", "🦊" * 20_000]
    add([f"c{n}" for n in range(len(answers))], answers)
    *cells, long = workbook.read(OUTPUT, ["review"], None).rows[0][2:]
    assert cells == [*texts, 0.93, 1.1, True, str(10**20), "nan", '["é"]', "a\ufffd\ufffd"]
    assert [cell.data_type for cell in openpyxl.load_workbook(OUTPUT).active[2][2:10]] == [*"sssssnnb"]
    assert long.endswith("characters]") and len(long.encode("utf-16-le")) <= 2 * 32_767
    assert "O2 is too long" in caplog.text


def test_a_new_workbook_keeps_the_types_of_another_kind_of_table():
    day = datetime.datetime(2024, 3, 1, 9, 30)
    row = ["=A1", "#N/A", "_x0041_", 1.5, day, day.replace(tzinfo=datetime.UTC)]
    workbook.write(OUTPUT, Table([*"abcdef"], [row]), Added(["answer"], {0: ["-"]}))
    assert workbook.read(OUTPUT, ["a"], None).rows == [[*row[:5], "2024-03-01 09:30:00+00:00", "-"]]
