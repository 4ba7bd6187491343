"""`Client.table`, with pandas and Polars."""

import subprocess
import sys
from typing import Literal

import pandas as pd
import polars as pl
import pytest
from pydantic import BaseModel

from inferq import Client, InferqError
from inferq.batch import parts
from scripted import saying, script

both = pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])


class Customer(BaseModel):
    name: str


class Review(BaseModel):
    stars: int
    mood: Literal["good", "bad"]
    customer: Customer
    tags: list[str]


class Node(BaseModel):
    name: str
    children: list["Node"]


@pytest.fixture
def client(stack, state):
    with Client(stack.url) as client:
        yield client


@pytest.fixture
def interrupt(monkeypatch):
    """Makes a call with Ctrl-C pressed once its rows have been sent."""

    def press(*_):
        raise KeyboardInterrupt

    def interrupt(call, *arguments, **options):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(parts, "wait", press)
            call(*arguments, **options)

    return interrupt


def values(series):
    return [None if pd.isna(value) is True else value for value in series.to_list()]


def test_a_pandas_frame_keeps_its_index_order_and_dtypes(client):
    columns = {
        "text": [saying("no, thanks"), None, saying("yes")],
        "answer": pd.array([1, pd.NA, 3], "Int8"),
        0: pd.Categorical(["a", "b", "a"]),
    }
    frame = pd.DataFrame(columns, pd.Index([9, 2, 9], name="id"))
    before = frame.copy()
    result = client.table(frame, "{text}", choices=["yes", "no, thanks"])
    pd.testing.assert_frame_equal(frame, before)
    pd.testing.assert_frame_equal(result.iloc[:, :3], before)
    assert values(result["answer_2"]) == ["no, thanks", None, "yes"]
    assert values(result["error"]) == [None, "Skipped: the prompt's columns are empty.", None]


def test_a_polars_frame_keeps_its_order_and_dtypes(client):
    frame = pl.DataFrame({"text": [script("b"), script("a")], "n": pl.Series([1, None], dtype=pl.UInt8)})
    result = client.table(frame, "{text}")
    assert result.select(frame.columns).equals(frame)
    assert (result["answer"].to_list(), result.dtypes) == (["b", "a"], [pl.String, pl.UInt8, pl.String, pl.String])


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame(
            {"a": pd.array([0.1], "float32"), "b": [float("nan")], "c": [pd.NA], "d": [pd.NaT], "e": [[1, 2]]}
        ),
        pl.DataFrame(
            {"a": pl.Series([0.1], dtype=pl.Float32), "b": [float("nan")], "c": None, "d": None, "e": [[1, 2]]}
        ),
    ],
)
def test_missing_values_are_empty(client, frame):
    result = client.table(frame, '["{a}|{b}|{c}|{d}|{e}"]')
    assert values(result["answer"]) == ["0.1||||[1, 2]"]


@both
def test_a_pydantic_class_gives_typed_columns_and_a_failed_row_an_error(client, library):
    review = '{"stars": 4, "mood": "bad", "customer": {"name": "a"}, "tags": ["x"]}'
    frame = library.DataFrame({"text": ["x" * 9000, script(review)]})
    result = client.table(frame, "{text}", schema=Review, model="scripted")
    assert (type(result), str(result["stars"].dtype)) == (library.DataFrame, "Int64")
    assert [values(result[name]) for name in Review.model_fields] == [
        [None, value] for value in (4, "bad", {"name": "a"}, ["x"])
    ]
    assert [bool(error) for error in values(result["error"])] == [True, False]


@both
@pytest.mark.parametrize("schema", [Node, {"properties": {"name": {}, "children": {}}}])
def test_a_recursive_class_and_a_dict_are_schemas(client, library, schema):
    result = client.table(library.DataFrame({"t": [script('{"name": "a", "children": []}')]}), "{t}", schema=schema)
    assert (list(result.columns), values(result["name"])) == (["t", "name", "children", "error"], ["a"])


@both
def test_an_empty_frame_gets_the_columns(client, library, sent):
    result = client.table(library.DataFrame({"text": ["a"]}).head(0), "{text}")
    assert (list(result.columns), len(result), sent()) == (["text", "answer", "error"], 0, [])


def test_an_interrupted_call_is_resumed_whatever_is_asked_meanwhile(client, interrupt, sent, state):
    frame, options = pd.DataFrame({"text": list(map(script, "abcd"))}), {"stop": ("x", "y"), "logit_bias": {1: 0}}
    interrupt(client.table, frame, "{text}", **options)
    other = pd.DataFrame({"text": list(map(script, "aefgh"))})
    assert values(client.table(other, "{text}", **options)["answer"]) == list("aefgh")
    assert values(client.table(frame, "{text}", **options)["answer"]) == list("abcd")
    assert (sent(), list(state.iterdir())) == ([4, 5], [])


def test_a_resumed_call_sends_only_the_rows_that_are_new(client, interrupt, sent):
    interrupt(client.table, pl.DataFrame({"text": list(map(script, "abc"))}), "{text}")
    result = client.table(pl.DataFrame({"text": list(map(script, "cbd"))}), "{text}")
    assert (values(result["answer"]), sent()) == (list("cbd"), [3, 1])


def test_repeating_a_call_retries_only_its_failed_rows_unless_forced(client, sent):
    frame = pl.DataFrame({"text": [script("a"), script("a long answer")]})
    for force in (False, True):
        assert values(client.table(frame, "{text}", max_tokens=4, force=force)["answer"]) == ["a", None]
    assert (values(client.table(frame, "{text}")["answer"]), sent()) == (["a", "a long answer"], [2, 2, 1])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"frame": [{"text": "a"}]}, "pandas or Polars"),
        ({"prompt": "{txt}"}, "no column 'txt'"),
        ({"prompt": "{photo}"}, "add image_column"),
        ({"schema": int}, "pydantic class"),
        ({"choices": ["only"]}, "two or more"),
        ({"temprature": 1}, "temprature"),
        ({"model": "other"}, "The models are"),
    ],
)
def test_a_mistake_raises_before_anything_is_sent(client, sent, options, cause):
    with pytest.raises(InferqError, match=cause):
        client.table(**{"frame": pd.DataFrame({"text": ["a"], "photo": ["a.png"]}), "prompt": "{text}", **options})
    assert sent() == []


def test_no_library_of_an_extra_is_imported_until_it_is_used():
    heavy = {"pandas", "polars", "pyarrow", "pypdfium2", "pi_heif"}
    code = f"import sys, inferq.client, inferq.batch.frames; print({heavy} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
