"""The files that `inferq batch` reads and writes."""

import base64
import csv
import datetime
import io
import json
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inferq_shared.errors import InferqError
from inferq_shared.tables.choices import Choices
from tabular import answered, bodies, prompts, records, rows


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def workbook(*cells):
    book = openpyxl.Workbook()
    for row in cells:
        book.active.append(row)
    return book


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", 'id,text\n1,"é, b"\n2,c'),
        ("a.CSV", '\ufeffText ,id\r\n"é, b",1\r\n\r\n,\r\nc,2\r\n'),
        ("a.csv", "id;text\r1;é, b\r2;c\r"),
        ("a.csv", "sep=|\nid|text\n1|é, b\n2|c\n"),
        ("a.csv", 'Text\n\nReviews, May\nid,text\n1,"é, b"\n2,c\n'),
        ("a.csv", "text\né, b\nc\n"),
        ("a.csv", "id\ttext\r\n1\té, b\r\n2\tc\r\n".encode("utf-16")),
        ("a.tsv", 'id\ttext\n"1" 2\té, b\n2\tc\n'),
        ("a.txt", "city\ttext\r\nMálaga\té, b\r\nOslo\tc\r\n".encode("utf-16")),
        ("a.txt", 'Reviews\t\r\n"Text"\tid\r\n"é, b"\t1\r\nc\t2\r\n'.encode("utf-16")),
        ("a.txt", "id;text\n1;é, b\n2;c\n"),
        ("a.txt", "text\né, b\nc\n"),
        ("a.jsonl", '\ufeff{"text": "é, b"}\r\n\r\n{"id": 2, "text": "c"}'),
        ("a.jsonl", '{"text": "é, b"}\n{" Text": "c"}'),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_prompts(name, data):
    assert prompts(rows(name, data)) == ["é, b", "c"]


def test_a_text_file_has_a_prompt_on_each_line():
    work = rows("a.txt", "one {x}\r\n\r\ntwo\u2028three".encode("utf-16"), prompt=None)
    assert prompts(work) == ["one {x}", "two\u2028three"]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.csv", "text\né".encode("cp1252"), "--encoding"),
        ("a.csv", "Title\nid;txt\n1;a\n2;b", r"no column 'text'. The columns are: \{id\}, \{txt\}"),
        ("a.txt", "id\ttxt\n1\ta", r"no column 'text'. The columns are: \{id\}, \{txt\}"),
        ("a.txt", "one\ntext\ntwo", r"The columns are: \{prompt\}"),
        ("a.parquet", "id,text", "not Parquet"),
        ("a.csv", "text,text\na,b", "both called"),
        ("a.csv", "id,text\n1,a\n2,b, c", "row 3 has 3 values"),
        ("a.csv", 'id,text\n1,"a\n2,b', "row 2 has a stray or unclosed quote"),
        ("a.csv", "", "no rows"),
        ("a.csv", "id,text\n1,", "empty in every row"),
        ("a.xlsx", "id,text", "not xlsx"),
        ("a.jsonl", '{"text": 1}\n[]', "Line 2"),
        ("a.jsonl", '{"text": "\\ud83d"}', "Line 1.*surrogate"),
        ("a.xls", "", "cannot be read"),
    ],
)
def test_an_ambiguous_or_broken_file_is_refused_with_its_cause(name, data, cause):
    with pytest.raises(InferqError, match=cause):
        rows(name, data)


def test_a_legacy_encoding_is_read_when_named_and_written_as_unicode():
    work = rows("a.csv", "text\né\n".encode("cp1252"), encoding="cp1252")
    assert answered(work, "日") == "\ufefftext,answer,error\né,日,\n".encode()


def test_braces_that_name_no_column_are_text():
    work = rows("a.csv", "text,b\n{b},x", prompt='{"a": {"b": "{text}"}} {} {{b}} {1, 2}')
    assert prompts(work) == ['{"a": {"b": "{b}"}} {} {b} {1, 2}']


@pytest.mark.parametrize("schema", ["{", '{"stars": "integer"}', '{"type": "text"}', '{"properties": 1}'])
def test_a_bad_schema_is_refused(schema):
    Path("schema.json").write_text(schema)
    with pytest.raises(InferqError, match="schema"):
        rows("a.csv", "text\na", schema=Path("schema.json"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_csv_keeps_its_form_its_values_and_its_own_answer_column(encoding):
    work = rows("a.csv", "sep=;\r\nMay\r\nid;text;Answer\r\n007;a;=B3\r\n\r\n1e5;b\r\n3;;x\r\n".encode(encoding))
    assert answered(work, "=1+1", "-1.5") == (
        "sep=;\r\nMay\r\nid;text;Answer;answer_2;error\r\n007;a;=B3;'=1+1;\r\n\r\n1e5;b;;-1.5;\r\n"
        "3;;x;;Skipped: the prompt's columns are empty.\r\n"
    ).encode(encoding)


def test_any_cells_pass_through_a_csv():
    @settings(max_examples=50)
    @given(st.lists(st.text('a,;\t"\r\n =\x00é'), min_size=1, max_size=5), st.sampled_from(",;\t"))
    def check(cells, delimiter):
        table = [["text", "other"], *(["x", cell] for cell in cells)]
        csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=csv.QUOTE_ALL, lineterminator="\n").writerows(
            table
        )
        output = answered(rows("a.csv", text.getvalue()), *"y" * len(cells)).decode()
        assert [row[:2] for row in csv.reader(io.StringIO(output, newline=""), delimiter=delimiter)] == table

    check()


def test_records_keep_their_spelling():
    work = rows("a.jsonl", '{"text":1.10,"id":123456789012345678901234567890}\n', "out.jsonl")
    assert prompts(work) == ["1.10"]
    assert answered(work, "=a") == b'{"text":1.10,"id":123456789012345678901234567890, "answer":"=a","error":null}\n'


def test_a_workbook_keeps_its_types_formulas_and_other_sheets():
    day = datetime.datetime(2024, 5, 1)
    book = workbook(["May"], [], ["zip", "day", "sum"], [501, day, "=A4+1"], [2, day], [3, day])
    book.active["A4"].number_format = "00000"
    book.active["B4"].number_format = "yyyy-mm-dd"
    book.create_sheet("Notes", 0)["A1"] = "keep"
    book.save("a.xlsx")
    work = rows("a.xlsx", output="out.xlsx", prompt="{zip} {day}")
    assert prompts(work)[0] == "00501 2024-05-01"
    book = openpyxl.load_workbook(io.BytesIO(answered(work, "=1+1", "a\x00\uffff", "🦊" * 20_000)))
    sheet = book["Sheet"]
    assert [cell.value for cell in sheet[4]] == [501, day, "=A4+1", "=1+1", None]
    assert [cell.data_type for cell in sheet[4][:4]] == ["n", "d", "f", "s"]
    assert (sheet["D3"].value, sheet["D5"].value, book["Notes"]["A1"].value) == ("answer", "a\ufffd\ufffd", "keep")
    assert "[cut" in sheet["D6"].value
    assert len(sheet["D6"].value.encode("utf-16-le")) <= 2 * 32_767


def test_a_formula_without_its_result_is_not_put_in_a_prompt():
    workbook(["text"], ["=1+1"]).save("a.xlsx")
    with pytest.raises(InferqError, match="Row 2 has the formula"):
        rows("a.xlsx")


def test_a_csv_becomes_a_workbook_of_text():
    sheet = openpyxl.load_workbook(io.BytesIO(answered(rows("a.csv", "id,text\n007,=A1", "out.xlsx"), "b"))).active
    assert [(cell.value, cell.data_type) for cell in sheet[2][:3]] == [("007", "s"), ("=A1", "s"), ("b", "s")]


def test_a_folder_gives_its_photos_in_natural_order_without_its_clutter():
    for name in ("10.JPG", "2.png", "trip/1.jpeg", "._2.png", ".cache/3.png", "Thumbs.db", "notes.txt"):
        (path := Path("photos", name)).parent.mkdir(exist_ok=True)
        path.write_text(name)
    work = rows("photos", prompt="Describe it.")
    urls = [parts[0]["image_url"]["url"] for parts in prompts(work)]
    assert [base64.b64decode(url.partition(",")[2]) for url in urls] == [b"2.png", b"10.JPG", b"trip/1.jpeg"]
    assert answered(work, *"abc").decode("utf-8-sig").split() == [
        "file,answer,error",
        "2.png,a,",
        "10.JPG,b,",
        "trip/1.jpeg,c,",
    ]


def test_an_image_models_answers_are_a_folder_of_pngs_with_an_index():
    work = rows("a.txt", "A ../föx!\n", "pictures", prompt=None, fields={"size": "64x64"})
    assert bodies(work) == [{"size": "64x64", "prompt": "A ../föx!", "response_format": "b64_json"}]
    record = {"error": None, "response": {"body": {"data": [{"b64_json": base64.b64encode(b"png").decode()}]}}}
    work.write(Path("draft"), lambda _: json.dumps(record))
    assert Path("draft/0001-a-fox.png").read_bytes() == b"png"
    assert "A ../föx!,0001-a-fox.png," in Path("draft/index.csv").read_text("utf-8")


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ("a\tb\nc\td\n", ["a\tb", "c\td"]),
        ("prompt\nb\n", ["prompt", "b"]),
        ("a\nprompt\tb\n", ["a", "prompt\tb"]),
        ("id\tPrompt\n1\tb\n", ["b"]),
    ],
)
def test_a_text_file_is_lines_of_prompts_unless_it_begins_with_a_header(data, expected):
    assert prompts(rows("a.txt", data, prompt="{prompt}")) == expected


def test_a_format_can_be_named_in_place_of_a_suffix():
    work = rows("export.dat", "id;text\n1;a\n", "out.dat", input_format="csv", output_format="jsonl")
    assert json.loads(answered(work, "b")) == {"id": "1", "text": "a", "answer": "b", "error": None}


def test_text_from_another_format_is_no_formula_in_a_csv():
    work = rows("a.jsonl", '{"text": "=1+1", "@at": -2, "price": "-$5.00"}')
    assert answered(work, "b").decode("utf-8-sig").split() == ["text,'@at,price,answer,error", "'=1+1,-2,-$5.00,b,"]


def systems(work):
    return [body["messages"][0]["content"] for body in bodies(work)]


def test_the_system_message_takes_a_rows_values_and_leaves_other_braces(caplog):
    system = 'Customer { ID }. Say {"a": {"b": 1}}, {name}, {{name}} or {{id}}.'
    work = rows("a.csv", "id,text\n7,a\n{text},a", system=system, choices="{id},no")
    rest = '. Say {"a": {"b": 1}}, {name}, {{name}} or {id}.\n\n' + Choices(["{id}", "no"]).instructions
    assert systems(work) == [f"Customer 7{rest}", f"Customer {{text}}{rest}"]
    assert "{name} is sent as it is" in caplog.text


def test_braces_in_the_system_message_do_not_move_the_header():
    work = rows("a.csv", "text,b,c\nfirst,yes,no\n", system="Say {yes} or {no}.")
    assert (prompts(work), systems(work)) == (["first"], ["Say {yes} or {no}."])


def test_only_the_system_message_need_name_a_column():
    work = rows("a.csv", "Title\nid,text\n1,a\n2,\n", prompt="Sum it up.", system="Read: {text}")
    assert (prompts(work), systems(work)) == (["Sum it up."], ["Read: a"])


def test_rows_that_differ_only_in_their_system_message_keep_their_keys_when_sorted():
    def keys(data):
        return [request.key for request in rows("a.csv", data, system="{id}").requests()]

    assert keys("id,text\n1,a\n2,a") == keys("id,text\n2,a\n1,a")[::-1]


def test_a_trial_shows_each_rows_inputs_beside_its_answer(caplog):
    answered(rows("a.csv", f'id,text,other\n7,"a\nb",x\n8,{"c" * 200},x\n9,d,x', system="{id}", limit=2), "yes", "no")
    assert caplog.messages == [
        "row 2 | text: a b | id: 7 | answer: yes",
        f"row 3 | text: {'c' * 119}… | id: 8 | answer: no",
    ]


def test_what_a_field_adds_to_the_response_is_a_column():
    tools = [{"type": "function", "function": {"name": "f"}}]
    work = rows("a.csv", "text\na", "out.jsonl", fields={"logprobs": True, "tools": tools})
    choice = {"message": {"content": None, "tool_calls": [{"id": "1"}]}, "logprobs": {"content": [{"logprob": -1.5}]}}
    added = {"answer": None, "logprobs": [{"logprob": -1.5}], "tool_calls": [{"id": "1"}], "error": None}
    assert json.loads(answered(work, choice)) == {"text": "a", **added}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("n", {"fields": {"n": 2}}),
        ("guided_choice", {"fields": {"guided_choice": ["a", "b"]}, "choices": "c,d"}),
        ("response_format", {"fields": {"response_format": "url"}, "output": "pictures"}),
    ],
)
def test_a_field_that_would_be_dropped_is_refused(name, options):
    with pytest.raises(InferqError, match=f"{name} cannot be set"):
        rows("a.csv", "text\na", **options)


def cut_off(text):
    return {"finish_reason": "length", "message": {"content": text}}


def test_a_cut_off_answer_can_be_kept_and_is_marked():
    output = records(
        answered(rows("a.csv", "text\na\nb\nc", keep_cut_off=True), cut_off("Once up"), "whole", cut_off(""))
    )
    assert [(row["answer"], row["cut_off"], row["error"][:22]) for row in output] == [
        ("Once up", "true", ""),
        ("whole", "false", ""),
        ("", "", "The answer was cut off"),
    ]


def test_cut_off_json_keeps_the_properties_that_it_reached():
    work = rows("a.csv", "text\na", schema={"properties": {"n": {}, "why": {}, "last": {}}}, keep_cut_off=True)
    (row,) = records(answered(work, cut_off('{"n": 1, "why": "Beca')))
    assert row == {"text": "a", "n": "1", "why": "Beca", "last": "", "cut_off": "true", "error": ""}


def test_part_of_a_choice_is_never_kept():
    (row,) = records(answered(rows("a.csv", "text\na", choices="not sure,no", keep_cut_off=True), cut_off("no")))
    assert (row["answer"], "cut off" in row["error"]) == ("", True)
