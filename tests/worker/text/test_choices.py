"""Choosing among whole answers, and truncating prompts, through the runner with no processes."""

import math
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferq_shared.errors import InferqError
from inferq_shared.settings import ModelSettings
from inferq_shared.store.suspects import Suspicion
from inferq_worker.engines.base import Attempt, TextModel
from inferq_worker.text.runner import TextRunner
from scripted import TEMPLATE, TOKENS, Engine, Vocabulary, chat, script

JOB = SimpleNamespace(owner="", id="j", kind="chat", priority=0, created_at=0, model="m", batch_id="b", timeout_s=None)


def distribution(tokens):
    """Over a, b, c and d, by every token so far."""
    probabilities = np.full(len(TOKENS), 1e-30)
    probabilities[ord("a") : ord("e")] = np.random.default_rng(zlib.crc32(repr(tokens).encode())).dirichlet([0.7] * 4)
    return probabilities + 1e-30


class RandomEngine(Engine):
    def __init__(self, rewinds=True):
        super().__init__(500, slots=8)
        self.rewinds, self.fed = rewinds, 0

    def feed(self, feeds):
        self.fed += sum(len(feed.tokens) for feed in feeds)
        super().feed(feeds)
        rows = [np.log(distribution(self.held[feed.slot].tokens)) + 7 for feed in feeds if feed.logits]
        return np.array(rows, np.float32)


def run(body, engine=None, template=TEMPLATE):
    model = TextModel(engine or Engine(500, slots=8), Vocabulary(), "cpu", template)
    runner, attempt = TextRunner(model, ModelSettings(source="none", draft_tokens=0), []), Attempt(JOB, Suspicion())
    runner.submit({attempt: runner.prepare(JOB, {"temperature": 0, **body})})
    while not attempt.outcome.done():
        runner.step(lambda _: None)
    return attempt.outcome.result().result


def scored(*items, choices, **options):
    return chat(*items, guided_choice=choices, choice_probabilities=True, **options)


def exact_probabilities(prompt, choices):
    weights = {}
    for choice in choices:
        weight = 1
        for depth in range(len(choice) + 1):
            if not (rivals := [other for other in choices if other != choice and other.startswith(choice[:depth])]):
                break
            following = distribution([*prompt, *choice[:depth].encode()])
            continued = sum(following[ord(letter)] for letter in {other[depth:][:1] for other in rivals} - {""})
            weight *= following[ord(choice[depth])] if depth < len(choice) else 1 - continued
        weights[choice] = weight
    return {choice: weight / sum(weights.values()) for choice, weight in weights.items()}


@given(st.lists(st.text("abc", min_size=1, max_size=5), min_size=2, max_size=12, unique=True), st.booleans())
def test_the_likeliest_whole_choice_wins_and_the_prompt_is_computed_once(choices, rewinds):
    engine, body = RandomEngine(rewinds), scored("x" * 100, choices=choices)
    result = run(body, engine)
    prompt = Vocabulary().encode(f"<|turn|>user: {body['messages'][0]['content']}<|answer|>", controls=True)
    (choice,), expected = result["choices"], exact_probabilities(prompt, choices)
    assert choice["choice_probabilities"] == pytest.approx(expected, abs=5e-3)
    assert (choice["message"]["content"], choice["finish_reason"]) == (max(expected, key=expected.get), "stop")
    assert result["usage"]["prompt_tokens"] == len(prompt) <= engine.fed < 2 * len(prompt)


def test_choices_that_part_at_once_take_one_pass_and_no_token_past_the_parting():
    engine = RandomEngine()
    result = run(scored(choices=["the answer: aaaa", "the answer: bbbb"], max_tokens=1), engine)
    assert engine.fed == result["usage"]["prompt_tokens"] + len("the answer: ")
    assert len(result["choices"][0]["message"]["content"]) == 16


def test_a_temperature_samples_among_the_choices():
    choices = run(scored(choices=list("abcd"), temperature=1, n=128, seed=1), RandomEngine())["choices"]
    for letter, probability in choices[0]["choice_probabilities"].items():
        share = sum(choice["message"]["content"] == letter for choice in choices) / 128
        assert share == pytest.approx(probability, abs=0.15)


@pytest.mark.parametrize(
    ("template", "said", "reasoning"),
    [
        (TEMPLATE + "{{ '<think>' }}", "hm</think>\n\nnope", "hm"),
        (TEMPLATE + "{# <think> #}", "<think>hm</think>\n\nnope", "hm"),
        (TEMPLATE + "{# <think> #}", "nope", None),
    ],
    ids=["opened", "unprompted", "none after all"],
)
def test_a_model_that_reasons_chooses_after_its_reasoning(template, said, reasoning):
    # The scripted engine counts the template's opening as a part of the answer.
    lead = "<think>" if template.endswith("}}") else ""
    (choice,) = run(scored(lead + said, choices=["yes", "no", "nope"]), template=template)["choices"]
    assert (choice["message"]["content"], choice["message"].get("reasoning_content")) == ("nope", reasoning)
    assert math.isclose(choice["choice_probabilities"]["nope"], 1, abs_tol=1e-6)


def test_reasoning_that_is_cut_off_chooses_nothing():
    body = scored("<think>" + "hm" * 20, choices=["yes", "no"], max_tokens=20)
    (choice,) = run(body, template=TEMPLATE + "{# <think> #}")["choices"]
    assert (choice["finish_reason"], choice["message"]["content"], "choice_probabilities" in choice) == (
        "length",
        "",
        False,
    )


def with_parts(*parts, **options):
    content = [{"type": "text", "text": text, "truncate": marked} for text, marked in [(script("ok"), False), *parts]]
    return {"messages": [{"role": "user", "content": content}], **options}


def test_the_longest_marked_part_is_cut_to_leave_room_for_the_answer_and_the_rest_stays():
    engine = Engine(500, slots=2)
    result = run(with_parts(("a" * 5000, True), ("b" * 50, True), (" Which?", False), max_tokens=10), engine)
    assert (result["truncated"], result["usage"]["prompt_tokens"]) == (True, 490)
    assert b"a" + b"b" * 50 + b" Which?" in bytes(
        token for slot in engine.held.values() for token in slot.tokens if token < 256
    )
    assert "truncated" not in run(with_parts(("a" * 50, True)))
    with pytest.raises(InferqError, match="even without"):
        run(with_parts(("a" * 50, True), ("b" * 5000, False)))
