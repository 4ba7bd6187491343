"""`inferq batch --choices` and the options that go with it."""

import csv
import json

import numpy as np
import pandas as pd
import pytest

from harness import inferq, parse_events
from inferq import Client, InferqError
from inferq_shared.tables.calibration import calibrated
from scripted import chat, saying, script


def label(stack, folder, rows, *options):
    with (folder / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["prompt", "truth"], *rows])
    done = inferq("batch", "in.csv", "-o", "out.csv", "--json", "--url", stack.url, *options, cwd=folder)
    with (folder / "out.csv").open(newline="") as file:
        return done, list(csv.DictReader(file))


def test_each_model_gets_its_confidence_counts_accuracy_and_confusions(stack, tmp_path):
    rows = [
        [saying("yes"), "Yes "],
        [saying("yes"), "no"],
        [saying("no"), "no"],
        [saying("no"), ""],
        [saying("no"), "?"],
    ]
    models = ["-m", "scripted", "-m", "scripted:thinking"]
    done, out = label(stack, tmp_path, rows, "--choices", "yes,no,maybe", "--confidence", "--gold", "truth", *models)
    assert [(row["answer (scripted)"], row["confidence (scripted)"]) for row in out[1:3]] == [
        ("yes", "1.0"),
        ("no", "1.0"),
    ]
    report = {
        "counts": {"yes": 2, "no": 3, "maybe": 0},
        "checked": 3,
        "accuracy": 2 / 3,
        "confusions": [{"gold": "no", "answer": "yes", "rows": 1}],
    }
    assert json.loads(done.stdout)["labels"] == [{"model": model, **report} for model in models[1::2]]
    for shown in (
        "leaves out 1 rows",
        "Labels (scripted): no 3, yes 2, maybe 0.",
        "66.7% of 3",
        "no was taken for yes: 1",
    ):
        assert shown in done.stderr
    assert "Nearly all" not in done.stderr


def test_a_run_says_so_if_nearly_all_rows_got_one_label_and_few_rows_are_not_calibrated(stack, tmp_path):
    done, out = label(stack, tmp_path, [[saying("no"), ""]] * 6, "--choices", "yes,no", "--calibrate")
    assert ("Nearly all rows got 'no'" in done.stderr, "at least 20 answered rows" in done.stderr) == (True, True)
    assert [row["answer"] for row in out] == ["no"] * 6


@pytest.mark.parametrize("common", [0.5, 0.85])
def test_calibration_removes_a_leaning_without_evening_out_the_labels(common):
    rng = np.random.default_rng(0)
    truth = (rng.random(2000) > common).astype(int)
    weights = np.exp(2 * np.eye(2)[truth] + rng.normal(0, 0.4, (2000, 2)) + [3, 0])
    leaning = weights / weights.sum(axis=1, keepdims=True)
    assert (leaning.argmax(axis=1) == 0).mean() > 0.97
    assert (calibrated(leaning).argmax(axis=1) == truth).mean() > 0.98


def test_a_row_that_is_too_long_names_truncate_which_shortens_and_marks_it(stack, tmp_path):
    rows = [[saying("yes"), "short"], [saying("no"), "long " * 9000]]
    options = ["--prompt", "{prompt} {truth} Well?", "--system", "Be brief.", "--choices", "yes,no"]
    assert "--truncate shortens" in label(stack, tmp_path, rows, *options)[1][1]["error"]
    _, out = label(stack, tmp_path, rows, *options, "--truncate", "--retry-failed")
    assert [(row["answer"], row["truncated"], row["truth"]) for row in out] == [
        ("yes", "false", "short"),
        ("no", "true", "long " * 9000),
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"confidence": True}, "need choices"),
        ({"choices": ["a", "b"], "gold": "none"}, "no column 'none'"),
        ({"choices": ["a", "b"], "gold": "text"}, "holds the answers"),
        ({"choices": ["a", "b"], "gold": "truth"}, "none of the choices.*'1'"),
        ({"choices": ["a", "b"], "logprobs": True}, "cannot be combined"),
    ],
)
def test_a_mistake_is_named_before_anything_is_sent(stack, options, cause):
    with pytest.raises(InferqError, match=cause):
        Client(stack.url).table(pd.DataFrame({"text": ["x"], "truth": [1]}), "{text}", **options)


def test_the_api_gives_the_probabilities_streamed_or_not(stack):
    body = chat("card fee", guided_choice=["card", "card fee", "cash"], choice_probabilities=True)
    (choice,) = stack.http.post("/v1/chat/completions", json=body).json()["choices"]
    assert choice["choice_probabilities"] == pytest.approx({"card": 0, "card fee": 1, "cash": 0}, abs=1e-6)
    *events, _ = parse_events(stack.http.post("/v1/chat/completions", json={**body, "stream": True}).iter_lines())
    chunks = [event["data"]["choices"][0] for event in events]
    assert "".join(chunk["delta"].get("content", "") for chunk in chunks) == choice["message"]["content"] == "card fee"
    assert chunks[-1]["choice_probabilities"] == choice["choice_probabilities"]
    raw = {
        "prompt": script("b") + "<|answer|>",
        "structured_outputs": {"choice": ["a", "b"]},
        "choice_probabilities": True,
    }
    assert stack.run(raw, kind="completion")["result"]["choices"][0]["text"] == "b"
    assert stack.http.post("/v1/chat/completions", json=chat(choice_probabilities=True)).status_code == 400
