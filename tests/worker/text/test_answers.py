"""Whole answers, from a request's body through the scheduler, with no processes."""

import json
from types import SimpleNamespace

import pytest

from inferq_shared.errors import InferqError
from inferq_shared.settings import ModelSettings
from inferq_worker.engines.base import TextModel
from inferq_worker.text.decoding.scheduler import Scheduler
from inferq_worker.text.output.parser import Output
from inferq_worker.text.planner import Planner
from scripted import TEMPLATE, TOKENS, Engine, Vocabulary, chat

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
CLOSED_CITY = {**CITY, "additionalProperties": False}
JOB = SimpleNamespace(owner="", id="job", kind="chat", priority=0, created_at=0, model="scripted")


class CountingEngine(Engine):
    def __init__(self, rows=None):
        super().__init__(2000, slots=8)
        self.rows = rows
        self.steps = []

    def feed(self, feeds):
        self.steps.append(sum(len(feed.tokens) for feed in feeds))
        return super().feed(feeds)[:, : self.rows]


def plan(body, engine, **defaults):
    model = TextModel(engine, Vocabulary(), "cpu", TEMPLATE)
    return Planner(model, ModelSettings(source="none", defaults=defaults), []).plan(JOB, {"temperature": 0, **body})


def run(engine, *planned):
    scheduler = Scheduler(engine, 512)
    for answers in planned:
        scheduler.add(answers.sequences[0])
    while scheduler.busy:
        scheduler.step()


def answer(body, engine=None, **defaults):
    engine = engine or CountingEngine()
    run(engine, answers := plan(body, engine, **defaults))
    answers.take_deltas(answers.sequences[0])
    choice = answers.result()["choices"][0]
    return SimpleNamespace(**choice["message"], finish_reason=choice["finish_reason"])


def tool(parameters, **options):
    return [{"type": "function", "function": {"name": "f", "parameters": parameters, **options}}]


def test_forced_tokens_are_fed_in_one_step():
    engine = CountingEngine()
    assert answer(chat('{"city": "Rome"}', guided_json=CLOSED_CITY), engine).content == '{"city": "Rome"}'
    assert engine.steps[1:] == [len('{"city": "')]


def test_a_constrained_answer_ends_with_its_grammar_despite_ignore_eos():
    reply = answer(chat("12", guided_regex=r"\d+", ignore_eos=True, max_tokens=9))
    assert (reply.content, reply.finish_reason) == ("12", "stop")


def test_a_stop_string_cuts_a_constrained_answer_even_inside_forced_tokens():
    assert answer(chat(guided_json=CLOSED_CITY, stop=":")).content == '{"city"'


def test_a_choice_may_hold_any_character():
    text = "".join(map(chr, range(256))) + "\u2028🦊"
    assert answer(chat(guided_choice=[text])).content == text


@pytest.mark.parametrize(
    ("parameters", "names"),
    [
        (CITY, ["city"]),
        ({**CITY, "additionalProperties": True}, ["city", "x"]),
        ({**CITY, "required": ["city", "x"]}, ["city", "x"]),
    ],
)
def test_a_forced_call_has_only_the_listed_arguments_unless_the_schema_asks_for_more(parameters, names):
    call = '<tool_call>\n{"name": "f", "arguments": {"city": "Rome", "x": 1}}\n</tool_call>'
    reply = answer(chat(call, tools=tool(parameters), tool_choice="required", parallel_tool_calls=False))
    assert list(json.loads(reply.tool_calls[0]["function"]["arguments"])) == names


def test_a_default_limit_yields_to_the_requests_under_either_name():
    assert answer(chat("abcdef", max_tokens=4), max_completion_tokens=2).content == "abcd"
    assert answer(chat("abcdef"), max_completion_tokens=2).content == "ab"


def test_penalties_pass_over_tokens_that_the_model_has_no_logits_for():
    last = len(TOKENS) - 1
    body = chat("ab", logit_bias={last: 5}, repetition_penalty=1.1, no_repeat_ngram_size=9)
    assert answer(body, CountingEngine(rows=last - 2)).content == "ab"


def test_a_models_stops_end_the_turn_when_a_strict_tool_is_not_called():
    assert answer(chat("No.\n\nUser: why", tools=tool(CITY, strict=True)), stop=["\n\n"]).content == "No."


def test_an_unexpected_error_in_one_answer_fails_it_alone():
    class Broken(Output):
        def push(self, piece, *, last=False):
            raise IndexError("unforeseen")

    engine = CountingEngine()
    broken, sound = plan(chat("a"), engine), plan(chat("b"), engine)
    broken.sequences[0]._output = Broken()
    run(engine, broken, sound)
    assert "unforeseen" in broken.sequences[0].error.message
    assert sound.sequences[0].finish_reason == "stop"


@pytest.mark.parametrize(
    "constraint",
    [{"guided_regex": "(a{1000}){1000}"}, {"guided_regex": "a{100}{100}{100}"}, {"guided_choice": ["a" * 200_000]}],
)
def test_a_very_long_forced_run_is_found_a_token_at_a_time(constraint):
    engine = CountingEngine()
    assert answer(chat(max_tokens=5, **constraint), engine).content == "aaaaa"
    assert engine.steps[1:] == [1] * 4


def test_a_prompt_that_is_far_too_long_is_refused_after_tokenising_a_small_part_of_it():
    class Counting(Vocabulary):
        characters = 0

        def encode(self, text, *, controls):
            self.characters += len(text)
            return super().encode(text, controls=controls)

    vocabulary = Counting()
    vocabulary.pieces = [*TOKENS, b" " * 1000]
    planner = Planner(TextModel(CountingEngine(), vocabulary, "cpu", TEMPLATE), ModelSettings(source="none"), [])
    with pytest.raises(InferqError, match="at least"):
        planner.plan(JOB, chat("word " * 80_000))
    assert vocabulary.characters < 20_000
