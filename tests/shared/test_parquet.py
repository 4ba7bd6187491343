"""Parquet in and out."""

import datetime
import io
import json
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tabular import answered, prompts, records, rows

MAY = datetime.datetime(2024, 5, 1, 12, 30)
TYPED = pa.table(
    {
        "text": pa.array(["=a", None, "c"]).dictionary_encode(),
        "id": pa.array([2**64 - 1, None, 3], pa.uint64()),
        "score": pa.array([0.1, None, float("nan")], pa.float32()),
        "price": pa.array([Decimal("1.10"), None, None]),
        "at": pa.array([MAY, None, None], pa.timestamp("ns", "UTC")),
        "tags": pa.array([[{"day": MAY.date(), "raw": b"\xff"}], None, []]),
    },
    metadata={"owner": "me"},
)


@pytest.fixture(autouse=True)
def typed_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pq.write_table(TYPED, "a.parquet")


def read(data):
    return pq.read_table(pa.BufferReader(data))


def test_values_of_every_type_read_as_people_write_them():
    assert prompts(rows("a.parquet", prompt="{text}|{id}|{score}|{price}|{at}|{tags}")) == [
        '=a|18446744073709551615|0.1|1.10|2024-05-01 12:30:00+00:00|[{"day": "2024-05-01", "raw": "/w=="}]',
        "c|3||||[]",
    ]


def test_the_output_keeps_the_inputs_types_rows_and_metadata():
    output = read(answered(rows("a.parquet", output="out.parquet"), "x", "y"))
    assert output.drop_columns(["answer", "error"]).schema.equals(pq.read_schema("a.parquet"), check_metadata=True)
    assert output.drop_columns(["answer", "error", "score"]).equals(pq.read_table("a.parquet").drop_columns("score"))
    assert output["answer"].to_pylist() == ["x", None, "y"]
    assert output["error"].to_pylist() == [None, "Skipped: the prompt's columns are empty.", None]


def test_a_folder_of_parts_is_one_table():
    pq.write_to_dataset(pa.table({"text": ["a", "b"], "year": [1, 2]}), "parts.parquet", ["year"])
    assert prompts(rows("parts.parquet", prompt="{year}{text}")) == ["1a", "2b"]


def test_it_converts_to_every_other_output():
    def output(suffix):
        return answered(rows("a.parquet", output=f"out.{suffix}"), "x", "y")

    assert [row["text"] for row in records(output("csv"))] == ["'=a", "", "c"]
    assert [json.loads(line)["id"] for line in output("jsonl").splitlines()] == [2**64 - 1, None, 3]
    sheet = openpyxl.load_workbook(io.BytesIO(output("xlsx"))).active
    assert [cell.value for cell in sheet[2][:4]] == ["=a", "18446744073709551615", 0.1, 1.1]


def test_a_number_is_a_float_even_if_every_answer_is_whole():
    number = {"type": "number"}
    schema = {"properties": {"a": number, "b": {"anyOf": [number, {"type": "null"}]}, "c": {"type": "integer"}}}
    answer = '{"a": 1, "b": 2, "c": 3}'
    output = read(answered(rows("a.csv", "text\nx", "out.parquet", schema=schema), answer))
    assert output.schema.types[1:4] == [pa.float64(), pa.float64(), pa.int64()]
    assert records(answered(rows("a.csv", schema=schema), answer))[0]["a"] == "1"


def test_a_csv_becomes_columns_of_text():
    output = read(answered(rows("a.csv", "id,text,id\n007,a,1\n\n8,b\n", "out.parquet"), "x", "y"))
    assert output.to_pydict() == {"id": ["007", "8"], "text": ["a", "b"], "id_2": ["1", None]} | {
        "answer": ["x", "y"],
        "error": [None, None],
    }
    assert set(output.schema.types) == {pa.string()}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, None], [1, None]),
        ([1, 2.5], [1.0, 2.5]),
        ([[], ["a"]], [[], ["a"]]),
        ([{"a": 1}, {"b": "x"}], [{"a": 1, "b": None}, {"a": None, "b": "x"}]),
        ([1, "a"], ["1", "a"]),
        ([1, True], ["1", "true"]),
        ([2**70, 1], [str(2**70), "1"]),
        ([{}, {}], ["{}", "{}"]),
        ([[1], ["a"]], ["[1]", '["a"]']),
    ],
)
def test_a_column_has_its_values_type_or_else_is_text(values, expected):
    data = "\n".join(json.dumps({"text": "a", "old": value}) for value in values)
    work = rows("a.jsonl", data, "out.parquet", schema={"properties": {"new": {}}})
    output = read(answered(work, *(json.dumps({"new": value}) for value in values)))
    assert (output["old"].to_pylist(), output["new"].to_pylist()) == (expected, expected)
