"""`inferq batch` against the real stack. tests/shared/test_tables.py has the file formats."""

import csv
import io
import json
import os
import re
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from harness import INFERQ, ask, environment, free_port, inferq, jsonl, line, until
from inferq.batch import parts
from inferq.batch.inputs import source_for
from inferq.batch.pending import load_pending
from inferq.batch.run import run
from inferq.cli import app
from inferq.connection import Connection
from inferq_shared.errors import InferqError
from inferq_shared.tables.options import BatchOptions
from pictures import data_url, saved, square
from scripted import chat, saying, script

# Pending files that an earlier version wrote, each with its options and inputs.
VERSION_1 = json.loads((Path(__file__).parents[1] / "data/pending_version_1.json").read_text("utf-8"))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def batch(stack, tmp_path):
    """The command without a process of its own, which takes long to start."""

    def batch(source="in.csv", output="out.csv", connection=None, retry=False, force=False, detach=False, **options):
        order = BatchOptions(tmp_path / source, tmp_path / output, **options)
        run(connection or Connection(stack.url, None), order, detach=detach, retry=retry, force=force)

    return batch


def save(path, *prompts):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["id", "prompt"], *([f"0{n}", prompt] for n, prompt in enumerate(prompts))])


def column(path, name="answer"):
    with path.open(newline="") as file:
        return [row[name] for row in csv.DictReader(file)]


@pytest.fixture
def command(stack, state, monkeypatch, capsysbinary):
    """The command line, in this process. Gives its exit status, its output's bytes and its remarks."""

    def command(*arguments, stdin=b"", url=stack.url):
        monkeypatch.setattr(sys, "argv", ["inferq", "batch", *map(str, arguments), "--url", url])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as ended:
            app.main()
        output, remarks = capsysbinary.readouterr()
        return ended.value.code or 0, output, remarks.decode()

    return command


def test_a_spreadsheet_is_labelled_with_a_column_for_each_property(stack, tmp_path):
    save(tmp_path / "in.csv", script('{"id": -3, "note": "=1+1"}'))
    (tmp_path / "s.json").write_text('{"properties": {"id": {"type": "integer"}, "note": {"type": "string"}}}')
    arguments = ["in.csv", "--prompt", '{Prompt} like {"a": 1}', "--schema", "s.json", "-o", "out.csv", "--json"]
    done = inferq("batch", *arguments, cwd=tmp_path, INFERQ_URL=stack.url)
    assert (done.returncode, json.loads(done.stdout)["succeeded"]) == (0, 1)
    assert [column(tmp_path / "out.csv", name) for name in ("id", "id_2", "note")] == [["00"], ["-3"], ["'=1+1"]]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "out.csv", "s.json"]


def test_an_openai_file_gives_answers_and_errors_in_input_order(stack, tmp_path):
    bodies = [{"prompt": script(f"r{n}") + "<|answer|>", "top_p": 5 if n % 7 == 3 else 1} for n in range(30)]
    (tmp_path / "in.jsonl").write_bytes(jsonl(line(30 - n, body, "/v1/completions") for n, body in enumerate(bodies)))
    done = inferq("batch", "in.jsonl", "-o", "out.jsonl", "--url", f"{stack.url}/v1", cwd=tmp_path)
    records = [json.loads(text) for text in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [record["custom_id"] for record in records] == [str(30 - n) for n in range(30)]
    assert [bool(record["error"]) for record in records] == [n % 7 == 3 for n in range(30)]
    assert (done.returncode, "26 of 30" in done.stderr, "top_p" in done.stderr) == (1, True, True)


@pytest.mark.parametrize("url", ["/v1/responses", "/responses"], ids=["openai", "azure"])
def test_an_openai_file_may_ask_for_responses(batch, tmp_path, url):
    (tmp_path / "in.jsonl").write_bytes(jsonl([line(1, ask("yes"), url)]))
    batch("in.jsonl", "out.jsonl")
    (message,) = json.loads((tmp_path / "out.jsonl").read_text())["response"]["body"]["output"]
    assert message["content"][0]["text"] == "yes"


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_the_same_command_picks_up_its_batch(stack, tmp_path, gate, batch, sent, ending):
    save(tmp_path / "in.csv", script({"wait": gate}, "late"))
    # A test run that was started in the background would pass on its deafness to Ctrl-C.
    hearing = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    arguments = [*INFERQ, "batch", "in.csv", "-o", "out.csv", "--url", stack.url]
    with subprocess.Popen(arguments, env=environment(), preexec_fn=hearing) as first:
        try:
            until(sent)
            with pytest.raises(InferqError, match="Another inferq batch"):
                batch()
        finally:
            first.send_signal(ending)
    gate.touch()
    batch()
    assert (first.returncode != 0, column(tmp_path / "out.csv"), sent()) == (True, ["late"], [1])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["gate", "in.csv", "out.csv"]


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), InferqError("The line dropped.", "unavailable")])
def test_a_batch_whose_creation_is_never_confirmed_is_not_sent_again(stack, tmp_path, batch, sent, fault):
    faults = [fault]

    class Unlucky(Connection):
        def call(self, method, path, **options):
            reply = super().call(method, path, **options)
            if path == "/v1/batches" and faults:
                raise faults.pop()
            return reply

    save(tmp_path / "in.csv", script("once"))
    try:
        batch(connection=Unlucky(stack.url, None))
    except KeyboardInterrupt:
        batch()
    assert (faults, column(tmp_path / "out.csv"), sent()) == ([], ["once"], [1])


def test_a_cut_off_answer_fails_and_is_retried_alone_with_more_tokens(tmp_path, batch, sent):
    out = tmp_path / "out.csv"
    save(tmp_path / "in.csv", script("a"), script("a long answer"), script("b"))
    with pytest.raises(InferqError, match=r"1 failed.*row 3: The answer was cut off"):
        batch(fields={"max_tokens": 4})
    assert (column(out), [bool(error) for error in column(out, "error")]) == (["a", "", "b"], [False, True, False])
    with pytest.raises(InferqError, match="--retry-failed"):
        batch(fields={"max_tokens": 4})
    written = out.read_bytes()
    out.write_text("edited")
    with pytest.raises(InferqError, match="--force"):
        batch(retry=True)
    out.write_bytes(written)
    batch(retry=True)
    assert (column(out), sent()) == (["a", "a long answer", "b"], [3, 1])


def test_a_detached_run_is_collected_later_and_sends_only_rows_added_since(tmp_path, batch, sent, gate):
    save(tmp_path / "in.csv", script({"wait": gate}, "a"))
    batch(detach=True)
    assert not (tmp_path / "out.csv").exists()
    gate.touch()
    save(tmp_path / "in.csv", script("new"), script({"wait": gate}, "a"))
    batch()
    assert (column(tmp_path / "out.csv"), sent()) == (["new", "a"], [1, 1])


def test_another_prompt_replaces_an_unfinished_run_only_by_force(stack, tmp_path, batch, gate):
    save(tmp_path / "in.csv", script({"wait": gate}))
    batch(detach=True)
    (part,) = load_pending(tmp_path / "out.csv.pending").parts
    with pytest.raises(InferqError, match="differs in: prompt"):
        batch(prompt='["{id}"]')
    batch(prompt='["{id}"]', force=True)
    assert (column(tmp_path / "out.csv"), stack.ended_batch(part.batch_id).status) == (["00"], "cancelled")


@pytest.mark.parametrize(("limit", "value"), [("MAX_BATCH_LINES", 2), ("MAX_FILE_BYTES", 300)])
def test_rows_past_one_batchs_limit_go_into_several(tmp_path, batch, sent, monkeypatch, limit, value):
    monkeypatch.setattr(parts, limit, value)
    save(tmp_path / "in.csv", *map(script, "abcde"))
    batch()
    assert (column(tmp_path / "out.csv"), sent()) == (list("abcde"), [2, 2, 1])


def test_several_models_answer_side_by_side_up_to_the_limit(tmp_path, batch, sent):
    save(tmp_path / "in.csv", *map(saying, ("yes", "no", "yes")))
    batch(models=["scripted", "scripted:thinking"], choices="yes, no", limit=2)
    for name in ("answer (scripted)", "answer (scripted:thinking)"):
        assert column(tmp_path / "out.csv", name) == ["yes", "no", ""]
    assert sent() == [4]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"source": "missing.csv"}, "missing.csv"),
        ({"output": "taken.csv"}, "--force"),
        ({"output": "in.csv", "force": True}, "Name a new file"),
        ({"output": "no/folder.csv"}, "no/folder.csv"),
        ({"output": "out.pdf"}, "must end in"),
        ({"output": "pictures"}, "needs an image model"),
        ({"models": ["other"]}, "The models are: scripted"),
        ({"fields": {"temperature": 9}}, "temperature"),
        ({"retry": True}, "No failed lines"),
        ({"source": "broken.jsonl", "output": "out"}, "Line 2"),
        ({"source": "twice.jsonl", "output": "out"}, "Line 2 repeats"),
        ({"source": "twice.jsonl", "output": "out", "system": "Be brief."}, "their own models and options"),
    ],
)
def test_a_mistake_is_named_before_anything_is_sent_or_written(tmp_path, batch, sent, options, cause):
    good = line(1, chat("a"))
    files = {
        "in.csv": b"prompt\na",
        "taken.csv": b"",
        "broken.jsonl": jsonl([good, []]),
        "twice.jsonl": jsonl([good] * 2),
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    with pytest.raises(InferqError, match=cause):
        batch(**options)
    assert ({path.name: path.read_bytes() for path in tmp_path.iterdir()}, sent()) == (files, [])


def test_a_deleted_job_fails_its_own_row_and_moves_no_other_answer(stack, tmp_path, batch):
    save(tmp_path / "in.csv", *map(script, "abc"))
    batch(detach=True)
    (part,) = load_pending(tmp_path / "out.csv.pending").parts
    stack.ended_batch(part.batch_id)
    stack.http.delete(f"/v1/jobs/{stack.jobs(batch_id=part.batch_id)[-1]['id']}").raise_for_status()
    with pytest.raises(InferqError, match="row 2: Its job was deleted"):
        batch()
    assert column(tmp_path / "out.csv") == ["", "b", "c"]
    batch(retry=True)
    assert column(tmp_path / "out.csv") == ["a", "b", "c"]


def test_other_rows_or_a_gateway_without_the_batch_end_a_run_only_by_force(stack, tmp_path, batch):
    save(tmp_path / "in.csv", script("january"))
    batch(detach=True)
    receipt = (tmp_path / "out.csv.pending").read_bytes()
    save(tmp_path / "in.csv", script("february"))
    with pytest.raises(InferqError, match="differs in: every row"):
        batch()
    save(tmp_path / "in.csv", script("january"))
    (part,) = load_pending(tmp_path / "out.csv.pending").parts
    stack.http.delete(f"/v1/batches/{stack.ended_batch(part.batch_id).id}").raise_for_status()
    with pytest.raises(InferqError, match="--url and API key"):
        batch()
    assert (tmp_path / "out.csv.pending").read_bytes() == receipt
    (tmp_path / "out.csv.partial").write_text("mine")
    batch(force=True)
    assert (column(tmp_path / "out.csv"), (tmp_path / "out.csv.partial").read_text()) == (["january"], "mine")


@pytest.mark.parametrize("name", [name for name in VERSION_1["runs"] if name != "photos"])
def test_a_run_that_an_earlier_version_began_is_resumed_with_nothing_sent_again(stack, tmp_path, batch, sent, name):
    for file, text in VERSION_1["files"].items():
        (tmp_path / file).write_bytes(text.encode())
    options, pending = VERSION_1["runs"][name]["options"], VERSION_1["runs"][name]["pending"]
    options = options | ({"schema": Path(options["schema"])} if "schema" in options else {})
    (part,) = pending["parts"]
    answers = [f'{{"who": "earlier {n}"}}' for n in range(len(part["keys"]))]
    if "choices" in options:
        answers = ["no", "yes", "yes", "yes", "no", "no"]
    batch_id = stack.run_batch([line(n, chat(answer)) for n, answer in enumerate(answers)]).id
    (tmp_path / "out.jsonl.pending").write_text(json.dumps(pending | {"parts": [part | {"batch_id": batch_id}]}))
    batch(output="out.jsonl", detach=True, **options)
    batch(output="out.jsonl", **options)
    found = re.compile(r"\b(?:earlier \d|yes|no)\b").findall
    assert found((tmp_path / "out.jsonl").read_text()) == found(" ".join(answers))
    assert sent() == [len(answers)]


def test_photos_keep_the_keys_of_an_earlier_version_and_later_pages_are_new(tmp_path):
    (tmp_path / "photos").mkdir()
    square("red", 4).save("photos/a.png")
    square("red", 4).save("photos/b.tif", save_all=True, append_images=[square("blue", 4)])
    for path in (tmp_path / "photos").iterdir():
        os.truncate(path, 2000)
        os.utime(path, (1, 1))
    options, pending = VERSION_1["runs"]["photos"]["options"], VERSION_1["runs"]["photos"]["pending"]
    source = source_for(BatchOptions(**options | {"source": Path("photos"), "output": Path("out.csv")}))
    keys = [request.key for request in source.requests()]
    assert (keys[:4], len(set(keys))) == (pending["parts"][0]["keys"], 6)
    assert {"input": "photos", "limit": None, **source.settings} == pending["settings"]


def test_a_preview_prints_the_first_prompts_with_no_gateway_and_no_output(tmp_path, command):
    save(tmp_path / "in.csv", *"abcdefg")
    (tmp_path / "prompt.md").write_bytes("Read:\r\n{prompt}\r\n".encode("utf-8-sig"))
    (tmp_path / "system.md").write_text("Customer {id}")
    arguments = ["in.csv", "--prompt-file", "prompt.md", "--system-file", "system.md", "--preview"]
    status, output, _ = command(*arguments, url=f"http://127.0.0.1:{free_port()}")
    assert (status, output.count(b"--- row")) == (0, 5)
    assert output.startswith(b"--- row 2 ---\n[system] Customer 00\n[user] Read:\na\n\n--- row 3 ---\n")
    (first,) = json.loads(command(*arguments, "--limit", 1, "--json")[1])
    assert first["messages"][1] == {"role": "user", "content": "Read:\na"}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "prompt.md", "system.md"]


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["-"], 2, "-o"),
        (["-", "-o", "-", "--json"], 2, "--json"),
        (["-", "-o", "-", "-p", "a", "--prompt-file", "a"], 2, "not both"),
        (["-", "-o", "-", "--output-format", "pdf"], 1, "--output-format must be one of csv"),
        (["-", "-o", "-", "--input-format", "jsonl"], 1, "inferq: standard input: Line 1 is not"),
    ],
)
def test_a_mistake_in_the_options_is_named(command, arguments, status, cause):
    ended, output, remarks = command(*arguments, stdin=b"prompt\na\n")
    assert (ended, output, cause in remarks) == (status, b"", True), remarks


def test_a_preview_is_utf_8_whatever_the_locale(tmp_path):
    (tmp_path / "in.txt").write_text("café", "utf-8")
    done = inferq("batch", "in.txt", "--preview", cwd=tmp_path, PYTHONIOENCODING="ascii")
    assert done.stdout == "--- row 1 ---\n[user] café\n"


def test_logprobs_are_in_the_output(tmp_path, command):
    save(tmp_path / "in.csv", script("ab"))
    assert command("in.csv", "-o", "out.csv", "--set", "logprobs=true")[0] == 0
    assert [token["token"] for token in json.loads(*column(tmp_path / "out.csv", "logprobs"))] == ["a", "b"]


def test_a_nested_object_gets_no_invented_keys(tmp_path, batch):
    save(tmp_path / "in.csv", script('{"who": {"name": "a", "age": 1}}'))
    batch(schema={"properties": {"who": {"type": "object", "properties": {"name": {"type": "string"}}}}})
    assert column(tmp_path / "out.csv", "who") == ['{"name": "a"}']


@pytest.mark.parametrize(
    ("stdin", "arguments", "expected"),
    [
        (b"id;prompt\r\n1;a\r\n", [], b"id;prompt;answer;error\r\n1;a;ok;\r\n"),
        (b"id\tprompt\n1\ta\n", ["--output-format", "csv"], b"id,prompt,answer,error\n1,a,ok,\n"),
        (b'{"prompt": "a"}\n', [], b'{"prompt": "a", "answer":"ok","error":null}\n'),
        (b"a, b\n", ["--input-format", "txt"], b'prompt,answer,error\n"a, b",ok,\n'),
    ],
)
def test_a_table_passes_from_standard_input_to_standard_output(command, state, stdin, arguments, expected):
    assert command("-", "-o", "-", *arguments, stdin=stdin)[:2] == (0, expected)
    assert list(state.iterdir()) == []


def test_parquet_passes_through_a_pipe(command):
    pq.write_table(pa.table({"prompt": ["a"]}), file := io.BytesIO())
    output = command("-", "-o", "-", stdin=file.getvalue())[1]
    assert pq.read_table(pa.BufferReader(output)).to_pylist() == [{"prompt": "a", "answer": "ok", "error": None}]


@pytest.mark.parametrize("output", ["-", "out.csv"])
def test_a_piped_run_is_resumed_by_piping_the_same_rows(tmp_path, command, sent, output):
    assert command("-", "-o", output, "--detach", stdin=b"prompt\na\nb\n")[:2] == (0, b"")
    written = command("-", "-o", output, stdin=b"prompt\na\nb\nc\n")[1] or (tmp_path / output).read_bytes()
    assert (written, sent()) == (b"prompt,answer,error\na,ok,\nb,ok,\nc,ok,\n", [2, 1])


def test_the_model_sees_the_picture_that_a_row_names(new_stack, tmp_path, command):
    seeing = new_stack({"seeing": {"source": "none", "engine": "seeing:load"}}).start()
    square("red").save("a.png")
    save(tmp_path / "in.csv", "a.png", data_url(saved(square("blue"))), "gone.png")
    arguments = ["in.csv", "-o", "out.csv", "-p", "What colour is it? {prompt}"]
    status, _, remarks = command(*arguments, url=seeing.url)
    assert (status, "--image-column" in remarks) == (1, True)
    status, _, remarks = command(*arguments, "--image-column", "prompt", url=seeing.url)
    assert (status, "no picture gone.png" in remarks) == (1, True)
    assert column(tmp_path / "out.csv") == ["ff0000", "0000ff", ""]
