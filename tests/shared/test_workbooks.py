"""What the model reads of a workbook."""

import datetime
import json
import zipfile
from pathlib import Path

import openpyxl
import pytest

from inferq_shared.errors import InferqError
from workbooks import REVIEWS, SHEET, SOURCE, add_table, answer, made, make, parts, prompts, rewrite, save, values


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_prompt_has_the_text_that_each_cell_shows():
    cells = [
        (0.075, "0.0%", "7.5%"),
        (0.075, "0.0\\ %", "7.5 %"),
        (0.075, "0.0%_)", "7.5%"),
        (1234.5, "#,##0.00\\ [$€-407]", "1,234.50 €"),
        (5010042, "00000\\-0000", "00501-0042"),
        (1.520833333333333, "[h]:mm", "36:30"),
        (45352, "mmm yyyy", "Mar 2024"),
        (45352, 14, "2024-03-01"),
        (-1234.5, 44, "($1,234.50)"),
        (1.1, 2, "1.10"),
        (True, 0, "TRUE"),
        ("No", '"Dr "@', "Dr No"),
    ]
    with made(["review"]) as (book, sheet):
        for row, (value, code, _) in enumerate(cells, 1):
            sheet.write(row, 0, value, book.add_format({"num_format": code}))
    assert prompts() == [text for *_, text in cells]


@pytest.mark.parametrize("date_1904", [False, True])
def test_a_date_is_the_same_in_either_date_system(date_1904):
    with made(["review"], [datetime.date(2024, 3, 1)], date_1904=date_1904, default_date_format="d mmm yyyy"):
        pass
    assert prompts() == ["1 Mar 2024"]


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        ('t="inlineStr"><is><r><t xml:space="preserve">a </t></r><r><rPr><b/></rPr><t>&lt;b</t></r></is>', "a <b"),
        ('t="inlineStr">\n <is>\n  <t>東京</t>\n  <rPh sb="0" eb="2"><t>トウキョウ</t></rPh>\n </is>', "東京"),
        ('t="inlineStr"><is><t>a_x000D_\nb _x005F_x0041_ _xD83E__xDD8A_</t></is>', "a\nb _x0041_ 🦊"),
        ('t="e"><f>1/0</f><v>#DIV/0!</v>', "#DIV/0!"),
        ('t="d" s="1"><v>2024-03-01T09:30:00Z</v>', "1 Mar 2024"),
        ('t="d"><v>2024-03-01</v>', "2024-03-01"),
        ("><v>NaN</v>", "NaN"),
    ],
)
def test_each_kind_of_cell_is_read(cell, text):
    with made(["review"], [datetime.date(2000, 1, 1)], default_date_format="d mmm yyyy"):
        pass
    rewrite(SHEET, '<c r="A2".*?</c>', f'<c r="A2" {cell}</c>')
    assert prompts() == [text]


def test_a_shared_string_is_its_runs_without_its_reading_aid():
    with made(["review"]) as (book, sheet):
        sheet.write_rich_string("A2", "very ", book.add_format({"bold": True}), "good")
    rewrite("xl/sharedStrings.xml", "</si></sst>", '<rPh sb="0" eb="1"><t>aid</t></rPh></si></sst>')
    assert prompts() == ["very good"]


def test_a_style_that_a_strict_reader_refuses_does_not_matter():
    make(*REVIEWS)
    rewrite("xl/styles.xml", '<fill><patternFill patternType="none"/></fill>', "<fill/>")
    assert prompts() == ["Fine", "Bad"]


def test_a_formula_that_gives_empty_text_is_empty_and_one_without_a_result_is_refused():
    make(*REVIEWS)
    rewrite(SHEET, '<c r="B2".*?</c>', '<c r="B2" t="str"><f>""</f><v></v></c>')
    assert prompts() == ["Bad"]
    rewrite(SHEET, "<v></v>", "")
    with pytest.raises(InferqError, match='Row 2 has the formula ="" without its result'):
        prompts()


def test_formulas_whose_results_are_all_placeholders_are_remarked_on(caplog):
    make(["city", "review"], ["Oslo", '=A2&" was fine"'])
    assert prompts() == ["0"]
    assert "never calculated" in caplog.text


def test_a_picture_in_a_cell_is_not_read_as_an_error(caplog):
    make(*REVIEWS)
    rewrite(SHEET, '<c r="B2".*?</c>', '<c r="B2" t="e" vm="1"><v>#VALUE!</v></c>')
    assert prompts() == ["Bad"]
    assert "has pictures" in caplog.text


def test_a_merged_cell_gives_its_value_to_every_row_that_it_spans():
    rows = [["Kettle", "Boils fast"], [None, "Lid broke"], ["Fan", "Loud"], ["Iron"]]
    make(["product", "review"], *rows, merges=["A2:A3", "B4:B5"])
    assert prompts("{product}: {review}") == ["Kettle: Boils fast", "Kettle: Lid broke", "Fan: Loud", "Iron: Loud"]


def test_a_merged_cell_fills_the_columns_that_it_spans_unless_it_is_a_caption():
    make(["id", "pros", "cons"], ["Europe"], [1, "none"], merges=["A2:C2", "B3:C3"])
    assert prompts("{pros} {cons}") == ["none none"]


def test_columns_that_are_two_cells_wide_have_one_name():
    make(["review", None, "id"], ["Fine", None, 1], merges=["A1:B1", "A2:B2"])
    assert prompts("{review} {id}") == ["Fine 1"]


def test_a_range_merged_to_the_sheets_last_row_adds_no_rows():
    make(*REVIEWS)
    rewrite(SHEET, "</sheetData>", '</sheetData><mergeCells><mergeCell ref="A2:A1048576"/></mergeCells>')
    assert prompts("{city}") == ["Oslo", "Oslo"]


GROUPED = [["Survey"], ["review", "Q1", None, "Q2"], [None, "score", "note", "score", "by"], ["Fine", 1, "a", 2, "b"]]


@pytest.mark.parametrize("tall", [[], ["A2:A3"]])
@pytest.mark.parametrize(
    ("prompt", "text"),
    [
        ("{review}", "Fine"),
        ("{note}", "a"),
        ("{review} {Q1 score} {q2 / score} {Q1 note} {by}", "Fine 1 2 a b"),
    ],
)
def test_a_two_row_header_names_columns_by_sub_heading_or_with_their_group(tall, prompt, text):
    make(*GROUPED, merges=["A1:E1", "B2:C2", "D2:E2", *tall])
    assert prompts(prompt) == [text]
    answer(prompt)
    assert [row[5] for row in values()] == [None, None, "answer", text.upper()]
    assert prompts(f"{prompt} {{answer}}", "out.xlsx") == [f"{text} {text.upper()}"]


def test_a_repeated_sub_heading_is_refused_with_the_names_to_use():
    make(*GROUPED, merges=["A1:E1", "B2:C2", "D2:E2"])
    with pytest.raises(InferqError, match=r"are: \{review\}, \{Q1 score\}, \{note\}, \{Q2 score\}, \{by\}\."):
        prompts("{score}")


def test_a_header_with_one_group_is_two_rows_tall():
    make(["review", "Customer"], [None, "name", "city"], ["Fine", "Ann", "Oslo"], merges=["B1:C1"])
    answer()
    assert [row[3:] for row in values()] == [[None, None], ["answer", "error"], ["FINE", None]]


def test_a_tall_note_beside_the_header_does_not_take_records_into_it():
    make(["city", "review", "Read me"], *REVIEWS[1:], merges=["C1:D2"])
    assert prompts() == ["Fine", "Bad"]


def test_the_sheet_is_chosen_by_joined_headings_too():
    with made(["note"], ["x"]) as (book, _):
        sheet = book.add_worksheet()
        sheet.merge_range("B1:C1", "Q1")
        sheet.write_row("A2", ["id", "score", "by"])
        sheet.write_row("A3", [1, 5, "Ann"])
    assert prompts("{Q1 score}") == ["5"]


AMOUNTS = [["review", "amount"], ["Fine", 1], ["Bad", 2]]


@pytest.mark.parametrize(
    "last_rows",
    [
        [["Total", "=SUM(B2:B3)"]],
        [[], ["Summe", "=ROUND(SUBTOTAL(9,$B$2:$B$3),2)"], [None, "Source: survey"]],
        [["Total", "=SUM(B2:B3)"], ["Mean", "=AVERAGE(B2:B3)"]],
        [["=COUNTA(A2:A3)"]],
        [["All", None, "=SUM(B2:B3)"]],
    ],
)
def test_a_totals_row_gets_neither_an_answer_nor_a_note(last_rows, caplog):
    make(*AMOUNTS, *last_rows)
    answer()
    totals = [row[-2:] for row, old in zip(values()[3:], last_rows, strict=True) if "=" in str(old)]
    assert prompts() == ["Fine", "Bad"]
    assert totals and all(cells == [None, None] for cells in totals)
    assert "holds totals" in caplog.text


@pytest.mark.parametrize(("last_row", "count"), [(["Total:", 3], 2), (["Total", 4], 3), (["Good", 3], 3)])
def test_a_last_row_without_formulas_is_a_totals_row_if_it_says_so_and_adds_up(last_row, count):
    make(*AMOUNTS, last_row)
    assert len(prompts()) == count


def test_subtotals_between_records_are_left_out():
    make(*AMOUNTS, ["A", "=SUBTOTAL(9,B2:B3)"], ["Good", 3], ["B", "=SUBTOTAL(9,B5:B5)"], ["All", "=SUBTOTAL(9,B2:B6)"])
    assert prompts() == ["Fine", "Bad", "Good"]


@pytest.mark.parametrize(
    "formula",
    ["=SUM(B$2:B{row})", "=SUM(B$1:B{above})", "=MAX(C$1:C{above})+1", "=B{row}/SUM(B$2:B$3)", "=SUM(Other!C1:C2)"],
)
def test_a_record_with_a_sum_of_its_own_is_answered(formula):
    make(["review", "amount", "x"], *(["a", 1, formula.format(row=row, above=row - 1)] for row in range(2, 5)))
    assert prompts() == ["a"] * 3


def test_a_sum_beside_the_table_does_not_hide_a_record():
    make(AMOUNTS[0], ["Fine", 1, None, 5], ["Bad", 2, None, "=SUM(D1:D2)"])
    assert prompts() == ["Fine", "Bad"]


def test_an_excel_table_ends_at_its_first_gap_and_says_so(caplog):
    with made(*REVIEWS, ["Bern", "Added"], [], [None, "A footnote"]) as (_, sheet):
        add_table(sheet, "A1:B3", REVIEWS[0])
    assert prompts() == ["Fine", "Bad", "Added"]
    assert "below the table's end in row 4" in caplog.text


def test_a_csv_has_what_the_cells_show_and_json_has_their_values():
    cells = [(1234.5, "$#,##0"), (501, "00000"), (45352, "d mmm yy"), (True, 0)]
    with made(["review", "price", "zip", "day", "done", "none"], ["Fine"], ["Total"]) as (book, sheet):
        for column, (value, code) in enumerate(cells, 1):
            sheet.write(1, column, value, book.add_format({"num_format": code}))
        sheet.write_formula("B3", "=SUM(B2:B2)", None, 1234.5)
    answer(output="out.csv")
    answer(output="out.jsonl")
    assert Path("out.csv").read_text("utf-8-sig").splitlines()[1:] == [
        'Fine,"$1,235",00501,1 Mar 24,TRUE,,FINE,',
        "Total,1234.5,,,,,,",
    ]
    record = json.loads(Path("out.jsonl").read_text())
    assert list(record.values()) == ["Fine", 1234.5, "00501", "2024-03-01", True, None, "FINE", None]


def test_a_csv_of_a_two_row_header_has_one_row_of_names():
    make(*GROUPED, merges=["A1:E1", "A2:A3", "B2:C2", "D2:E2"])
    answer(output="out.csv")
    lines = Path("out.csv").read_text("utf-8-sig").splitlines()
    assert lines[:3] == ["Survey,,,,", ",Q1,,Q2,", "review,Q1 score,note,Q2 score,by,answer,error"]


def test_a_chart_sheet_is_passed_over():
    book = openpyxl.Workbook()
    for row in REVIEWS:
        book.active.append(row)
    book.create_chartsheet("Chart", 0)
    book.save(SOURCE)
    assert prompts() == ["Fine", "Bad"]


@pytest.mark.parametrize(
    ("pattern", "replacement", "cause"),
    [
        ("</sheetData>.*", "", "no element found"),
        ("<v>3</v>", "<v>99</v>", "out of range"),
        ('<row r="3"', '<row r="99999999"', "outside a sheet"),
        ('r="B3"', 'r="ZZZ3"', "outside a sheet"),
        ("<worksheet", '<!DOCTYPE w [<!ENTITY a "b">]><worksheet', "document type"),
    ],
)
def test_a_damaged_sheet_is_refused(pattern, replacement, cause):
    make(*REVIEWS)
    rewrite(SHEET, pattern, replacement)
    with pytest.raises(InferqError, match=f"in.xlsx is damaged.*{cause}"):
        prompts()


def test_a_file_that_was_cut_short_or_lacks_a_part_is_refused():
    make(*REVIEWS)
    data, contents = SOURCE.read_bytes(), parts(SOURCE)
    SOURCE.write_bytes(data[: len(data) // 2])
    with pytest.raises(InferqError, match="is damaged"):
        prompts()
    save({name: data for name, data in contents.items() if name != SHEET})
    with pytest.raises(InferqError, match=f"{SHEET} is missing"):
        prompts()


def test_damage_to_a_part_that_is_only_copied_is_found_before_any_row_is_sent():
    make(*REVIEWS)
    with zipfile.ZipFile(SOURCE, "a") as archive:
        archive.writestr("xl/media/image1.png", b"a whole picture")
    SOURCE.write_bytes(SOURCE.read_bytes().replace(b"a whole picture", b"a wrong picture"))
    with pytest.raises(InferqError, match=r"image1\.png fails its checksum"):
        prompts()


def test_a_zip_bomb_is_refused():
    make(*REVIEWS)
    rewrite(SHEET, "<sheetData>", "<sheetData>" + " " * 2**24)
    with pytest.raises(InferqError, match="zip bomb"):
        prompts()


def test_merged_ranges_that_would_fill_the_memory_are_refused():
    make(*REVIEWS)
    merges = '<mergeCell ref="A2:XFD1048576"/>' * 100
    rewrite(SHEET, "</sheetData>", f"</sheetData><mergeCells>{merges}</mergeCells>")
    with pytest.raises(InferqError, match="spans more than"):
        prompts()
