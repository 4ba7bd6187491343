"""The makers' sampling settings: below the operator's, which are below a request's."""

import json
from types import SimpleNamespace

import pytest

from inferq_shared.settings import ModelSettings
from inferq_worker.engines.weights.sampling import sampling_defaults
from inferq_worker.text.decoding.scheduler import Scheduler
from inferq_worker.text.planner import Planner
from subjects.checkpoints import TOKENS, edit_json, save_model, with_transformers
from subjects.gguf_designs import save_qwen2
from subjects.llama import load_gguf
from subjects.subject import load

JOB = SimpleNamespace(owner="", id="job", kind="completion", priority=0, created_at=0, model="tiny")
QWEN = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}


def answer(model, defaults=None, **fields):
    body = {"prompt": TOKENS[0].tolist(), "max_tokens": 16, "seed": 1, **fields}
    [sequence] = Planner(model, ModelSettings(source="none", defaults=defaults or {}), []).plan(JOB, body).sequences
    scheduler = Scheduler(model.engine, 512)
    scheduler.add(sequence)
    while scheduler.busy:
        scheduler.step()
    return sequence.tokens


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({"eos_token_id": 2, "max_length": 20, "max_new_tokens": 20, "num_beams": 4}, {}),
        ({"do_sample": True}, {}),
        (QWEN, QWEN),
        ({"do_sample": False, **QWEN}, QWEN | {"temperature": 0}),
        ({"top_k": None, "min_p": 0.05, "presence_penalty": 1.5}, {"min_p": 0.05, "presence_penalty": 1.5}),
        ({"temperature": 5, "top_p": "high", "top_k": 2.5, "min_p": float("nan"), "repetition_penalty": 0}, {}),
    ],
)
def test_only_what_a_file_states_and_a_request_could_say_is_taken(stated, expected):
    assert sampling_defaults(stated, ModelSettings(source="none")) == expected


def test_a_request_prevails_over_the_operator_who_prevails_over_the_makers(tmp_path):
    # transformers refuses the last two, and they must not stop the load.
    stated = {"do_sample": True, "repetition_penalty": 1.3, **QWEN, "max_new_tokens": -1, "early_stopping": "no"}
    edit_json(save_model(tmp_path) / "generation_config.json", **stated)
    operator = {"temperature": 1.7, "repeat_penalty": 3}
    model, tuned = load(tmp_path, device="cpu"), load(tmp_path, device="cpu", defaults=operator)
    assert answer(model) == answer(model, repetition_penalty=1.3, **QWEN) != answer(model, top_k=0, top_p=1)
    assert answer(tuned, operator) == answer(model, **QWEN | operator) != answer(model)
    assert answer(tuned, operator, temperature=0.6, repetition_penalty=1.3) == answer(model)


def test_greedy_answers_keep_the_makers_penalties_as_transformers_own_do(tmp_path):
    stated = {"do_sample": False, "repetition_penalty": 1.5, "no_repeat_ngram_size": 2}
    (save_model(tmp_path, tie_word_embeddings=True) / "generation_config.json").write_text(json.dumps(stated))
    expected, model = with_transformers(tmp_path).generate(TOKENS, max_new_tokens=16), load(tmp_path, device="cpu")
    assert answer(model) == answer(model, temperature=0) == expected[0].tolist()
    assert answer(model, repetition_penalty=1, no_repeat_ngram_size=0) != expected[0].tolist()


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({}, {}),
        ({"temp": 0.6, "top_k": 20, "top_p": 0.95, "mirostat": 2}, QWEN),
        ({"min_p": 0.05, "penalty_repeat": 1.1, "temp": 9.0}, {"min_p": 0.05, "repetition_penalty": 1.1}),
        ({"penalty_repeat": 1.1, "penalty_last_n": 0}, {}),
    ],
)
def test_a_gguf_states_them_under_general_sampling(tmp_path, stated, expected):
    path = save_qwen2(tmp_path, {f"general.sampling.{key}": value for key, value in stated.items()})
    assert load_gguf(path).defaults == expected
