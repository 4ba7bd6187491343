"""`inferq batch --embed`."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from counting import CONTEXT, vector_of
from harness import inferq, jsonl
from inferq.batch.preview import previews
from inferq.batch.run import run
from inferq.connection import Connection
from inferq_shared.errors import InferqError
from inferq_shared.tables import embeddings
from inferq_shared.tables.options import BatchOptions

TEXTS = [f"text {n}" if n != 5 else "" for n in range(11)]


@pytest.fixture
def embed(pooling_stack, tmp_path, monkeypatch):
    monkeypatch.setattr(embeddings, "_ROWS_A_PART", 4)
    monkeypatch.setattr(embeddings, "_ROWS_A_LINE", 3)

    def embed(source, output, retry=False, prompt="{text}", **options):
        order = BatchOptions(tmp_path / source, tmp_path / output, prompt, embed=True, **options)
        run(Connection(pooling_stack.url, None), order, detach=False, retry=retry, force=False)
        return read(tmp_path / output)

    return embed


def read(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    return list(map(json.loads, path.read_text().splitlines()))


def save(path, texts):
    rows = [{"id": str(n), "text": text} for n, text in enumerate(texts)]
    match path.suffix:
        case ".csv":
            path.write_text("A title\nid,text\n" + "".join(f"{row['id']},{row['text']}\n" for row in rows))
        case ".jsonl":
            path.write_bytes(jsonl(rows).replace(b"\n", b"\n\n", 2))
        case ".parquet" if path.stem == "folder":
            path.mkdir()
            pq.write_table(pa.Table.from_pylist(rows[:6]), path / "0.parquet")
            pq.write_table(pa.Table.from_pylist(rows[6:]), path / "1.parquet")
        case ".parquet":
            pq.write_table(pa.Table.from_pylist(rows), path)


@pytest.mark.parametrize(
    ("source", "output"),
    [
        ("in.csv", "out.parquet"),
        ("in.jsonl", "out.jsonl"),
        ("in.parquet", "out.jsonl"),
        ("folder.parquet", "o.parquet"),
    ],
)
def test_each_row_keeps_its_columns_and_gets_its_own_vector(embed, tmp_path, source, output):
    save(tmp_path / source, TEXTS)
    rows = embed(source, output)
    assert [(row["id"], row["text"]) for row in rows] == [(str(n), text) for n, text in enumerate(TEXTS)]
    assert (rows[5]["embedding"], rows.pop(5)["error"][:7]) == (None, "Skipped")
    np.testing.assert_allclose([row["embedding"] for row in rows], [vector_of(row["text"]) for row in rows], rtol=1e-6)


def test_a_column_has_one_type_in_parquet_whatever_the_later_parts_hold(embed, tmp_path):
    early, late = {"text": "a", "n": 1, "mixed": 1}, {"text": "b", "n": 1.5, "mixed": "x", "late": [1]}
    (tmp_path / "in.jsonl").write_bytes(jsonl([early] * 4 + [late]))
    rows = embed("in.jsonl", "out.parquet")
    assert [(row["n"], row["mixed"], row["late"]) for row in rows[3:]] == [(1, "1", None), (1.5, "x", [1])]
    assert pq.read_schema(tmp_path / "out.parquet").field("embedding").type.value_type == pa.float32()


def test_a_long_row_fails_alone_and_is_truncated_on_a_retry(embed, tmp_path):
    save(tmp_path / "in.csv", [*"abcde", "x" * CONTEXT, "f"])
    with pytest.raises(InferqError, match=r"^1 failed.* row 8: .*--truncate"):
        embed("in.csv", "out.parquet")
    assert [bool(row["embedding"]) for row in read(tmp_path / "out.parquet")] == [True] * 5 + [False, True]
    rows = embed("in.csv", "out.parquet", retry=True, truncate=True)
    assert [row["truncated"] for row in rows] == [False] * 5 + [True, False]
    np.testing.assert_allclose(rows[5]["embedding"], vector_of("x" * (CONTEXT - 2)), rtol=1e-6)


def test_a_limit_and_a_preview_span_parts(embed, tmp_path):
    save(tmp_path / "in.csv", TEXTS)
    rows = embed("in.csv", "out.jsonl", limit=6, fields={"dimensions": 2})
    assert [len(row.get("embedding") or ()) for row in rows] == [2] * 5 + [0, 2] + [0] * 4
    last = previews(BatchOptions(tmp_path / "in.csv", prompt="<{text}>", embed=True))[-1]
    assert (last["row"], last["messages"][0]["content"]) == ("row 7", "<text 4>")


def test_options_that_do_not_go_with_it_are_refused(embed, tmp_path):
    save(tmp_path / "in.csv", TEXTS)
    wrong = {
        "Parquet or JSON": {"output": "out.csv"},
        "--choices": {"choices": "a,b"},
        "needs an embedding": {"models": ["matcher"]},
    }
    for reason, options in wrong.items():
        with pytest.raises(InferqError, match=reason):
            embed("in.csv", **{"output": "out.jsonl", **options})


def test_the_command_embeds_lines_of_text_and_counts_rows(pooling_stack, tmp_path):
    (tmp_path / "in.txt").write_text("one\ntwo\n")
    done = inferq(
        "batch", "in.txt", "--embed", "-o", "-", "--url", pooling_stack.url, cwd=tmp_path, XDG_STATE_HOME=str(tmp_path)
    )
    found = [json.loads(text)["embedding"] for text in done.stdout.splitlines()]
    np.testing.assert_allclose(found, [vector_of("one"), vector_of("two")], rtol=1e-6)
    assert "2 of 2 lines succeeded" in done.stderr
