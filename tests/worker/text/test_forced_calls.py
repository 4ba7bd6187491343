"""Whatever a model says under a grammar in its own format is parsed into an answer that fits the schema."""

import json
from dataclasses import replace
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest
from transformers import AutoTokenizer

from inferq_shared.settings import ModelSettings
from inferq_shared.store.suspects import Suspicion
from inferq_worker.engines.base import Attempt, TextModel
from inferq_worker.engines.hf.vocabulary import HfVocabulary
from inferq_worker.text.runner import TextRunner
from scripted import Engine
from subjects.hf import GQA, save_tiny
from subjects.subject import load
from templates import JOB, VARIABLES, Pieces, markers_in, outcome, planner_for, real_templates

TEMPLATES = real_templates()
FAMILIES = ["Qwen3.5-4B", "GLM-4.7-Flash", "google-gemma-4-31B-it", "openai-gpt-oss-120b", "deepseek-ai-DeepSeek-V3.2"]
FAMILIES += ["Kimi-K2-Thinking", "MiniMax-M2", "mistralai-Ministral-3-14B-Reasoning-2512"]
OTHERS = ["Kimi-K3", "MiniMax-M3", "LFM2.5-8B-A1B", "openbmb-MiniCPM5-1B", "muse-spark", "Cohere2MoE"]
SEEDS = 40
QUESTION = [{"role": "user", "content": "a"}]
SMALL = {"type": "integer", "minimum": 0, "maximum": 99}
PROPERTIES = {
    "text": {"type": "string", "maxLength": 6},
    "code": {"type": "string", "pattern": r"^\d{3}$"},
    "day": {"type": "string", "format": "date", "pattern": "^[12]"},
    "unit": {"enum": ["1", "a b", "a", 2.5, None]},
    "maybe": {"anyOf": [{"type": "string", "minLength": 1, "maxLength": 3}, {"type": "null"}]},
    "on": {"type": "boolean"},
    "pair": {"type": "array", "items": {"type": "string", "maxLength": 3}, "minItems": 1, "maxItems": 2},
    "tree": {"$ref": "#/$defs/tree"},
    "counts": {"type": "object", "additionalProperties": SMALL},
}
TREE = {
    "type": "object",
    "properties": {"n": SMALL, "kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 1}},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["code", "unit", "tree"]}
SCHEMA["$defs"] = {"tree": TREE | {"required": ["n"], "additionalProperties": False}}


def tools(parameters):
    return [{"type": "function", "function": {"name": "f", "parameters": parameters}}]


def vocabulary_for(name):
    return Pieces(controls=markers_in(TEMPLATES[name]))


def babble(planner, vocabulary, body, seed):
    """Random tokens, with a liking for markers and signs, so that strings and reasoning end."""
    answers, draws = planner.plan(JOB, {"messages": QUESTION, "temperature": 0, **body}), np.random.default_rng(seed)
    liking = np.array(
        [1.5 * (token > 255) + (not chr(token).isalnum() and token < 128) for token in range(len(vocabulary.pieces))]
    )
    while not answers.sequences[0].ended:
        scores = (draws.gumbel(size=len(liking)) + 2 * liking).astype(np.float32)
        scores[list(b"<>\"'}]")] += 3
        answers.sequences[0].advance(scores)
    return answers


@pytest.mark.parametrize("name", FAMILIES + OTHERS)
def test_a_forced_call_fits_its_schema(name):
    vocabulary = vocabulary_for(name)
    planner = planner_for(TEMPLATES[name], vocabulary)
    body = {"tools": tools(SCHEMA), "tool_choice": "required", "parallel_tool_calls": False, "reasoning_effort": "none"}
    validator = jsonschema.Draft202012Validator(SCHEMA, format_checker=jsonschema.FormatChecker())
    for seed in range(SEEDS):
        answers = babble(planner, vocabulary, body, seed)
        said = vocabulary.spell(answers.sequences[0].tokens[answers.sequences[0].prompt_tokens :])
        _, content, [(function, arguments)], finish_reason = outcome(answers)
        assert (content, function, finish_reason, '"name": "f", "arguments"' in said) == (
            "",
            "f",
            "tool_calls",
            False,
        ), said
        assert not [error.message for error in validator.iter_errors(arguments)], said


@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": {"a": {"type": "string", "format": "ipv4"}}, "required": ["a"]},
        {"properties": {"<a>": SMALL}, "required": ["<a>"]},
        {"properties": {"a": {"const": "</parameter>"}}, "required": ["a"]},
    ],
    ids=["format", "key", "closer"],
)
def test_a_schema_that_the_models_format_cannot_hold_is_held_in_the_stand_in(parameters):
    vocabulary = vocabulary_for("Qwen3-Coder")
    body = {"tools": tools(parameters), "tool_choice": {"type": "function", "function": {"name": "f"}}}
    answers = babble(planner_for(TEMPLATES["Qwen3-Coder"], vocabulary), vocabulary, body, 0)
    jsonschema.validate(outcome(answers)[2][0][1], parameters, format_checker=jsonschema.FormatChecker())
    assert "<function=" not in vocabulary.spell(answers.sequences[0].tokens)


def run(runner, body):
    job = SimpleNamespace(**vars(JOB), batch_id="b", timeout_s=None)
    attempt, answers = Attempt(job, Suspicion()), runner.prepare(job, body)
    runner.submit({attempt: answers})
    while not attempt.outcome.done():
        runner.step(lambda _: None)
    return attempt.outcome.result().result["choices"][0], answers.sequences[0]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A random model whose real tokenizer has each family's markers, every other one as a control token."""
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny(folder, "llama", vocab_size=49400, **GQA)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    markers = markers_in("".join(TEMPLATES[name] for name in FAMILIES))
    tokenizer.add_tokens(markers[::2])
    tokenizer.add_tokens(markers[1::2], special_tokens=True)
    model = load(str(folder), device="cpu")
    return replace(model, vocabulary=HfVocabulary(tokenizer, [2]), template_variables=VARIABLES), tokenizer


@pytest.mark.parametrize(
    ("name", "closer", "written"),
    [
        ("Qwen3.5-4B", "</think>", "<parameter=zip>\n123\n</parameter>"),
        ("google-gemma-4-31B-it", "<channel|>", 'zip:<|"|>123<|"|>'),
        ("openai-gpt-oss-120b", "<|end|>", "to=functions.f"),
        ("deepseek-ai-DeepSeek-V3.2", "</think>", 'name="zip" string="true">123</｜DSML｜parameter>'),  # noqa: RUF001
    ],
)
def test_a_random_model_is_held_to_calls_json_and_choices_in_its_own_format(tiny, name, closer, written):
    model, tokenizer = tiny
    runner = TextRunner(replace(model, chat_template=TEMPLATES[name]), ModelSettings(source="none"), [])
    schema = {"type": "object", "properties": {"zip": {"const": "123"}, "n": SMALL}, "required": ["zip", "n"]}
    body = {"messages": QUESTION, "seed": 1, "reasoning_effort": "low", "max_tokens": 200}
    body["logit_bias"] = {tokenizer.convert_tokens_to_ids(closer): 10}
    choice, sequence = run(
        runner, body | {"tools": tools(schema), "tool_choice": "required", "parallel_tool_calls": False}
    )
    jsonschema.validate(json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]), schema)
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
    assert written in tokenizer.decode(sequence.tokens[sequence.prompt_tokens :])
    choice, _ = run(runner, body | {"guided_choice": ["<think>", closer]})
    assert (choice["message"]["content"] in ("<think>", closer), choice["finish_reason"]) == (True, "stop")


class Saying(Engine):
    """Says these tokens after the prompt, whatever it is fed."""

    def __init__(self, vocabulary, text):
        super().__init__(5000, slots=8)
        self.size, self.said, self.prompt_tokens = len(vocabulary.pieces), vocabulary.encode(text, controls=True), None

    def feed(self, feeds):
        ends = [feed.position + len(feed.tokens) for feed in feeds if feed.logits]
        logits = np.full((len(ends), self.size), -50, np.float32)
        for row, end in zip(logits, ends, strict=True):
            row[[*self.said, 256][min(end - self.prompt_tokens, len(self.said))]] = 0
        return logits

    def share(self, source, target, length):
        return length


@pytest.mark.parametrize("as_tokens", [True, False], ids=["tokens", "text"])
@pytest.mark.parametrize(
    ("name", "said", "reasoning"),
    [
        (
            "openai-gpt-oss-120b",
            "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>",
            "hm",
        ),
        ("openai-gpt-oss-120b", "<|channel|>final<|message|>", None),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]hm[/THINK]", "hm"),
        ("Cohere2MoE", "hm<|END_THINKING|><|START_TEXT|>", "hm"),
        ("GLM-4.6", "\n<think>hm</think>\n", "hm"),
    ],
)
def test_whole_choices_are_scored_after_the_reasoning_and_the_contents_header(name, said, reasoning, as_tokens):
    vocabulary = vocabulary_for(name) if as_tokens else Pieces()
    engine = Saying(vocabulary, said + "nope")
    model = TextModel(engine, vocabulary, "cpu", TEMPLATES[name], VARIABLES)
    runner = TextRunner(model, ModelSettings(source="none", draft_tokens=0), [])
    body = {
        "messages": QUESTION,
        "guided_choice": ["yes", "no", "nope"],
        "choice_probabilities": True,
        "temperature": 0,
    }
    engine.prompt_tokens = runner.prepare(JOB, body).sequences[0].prompt_tokens
    choice, _ = run(runner, body)
    assert (choice["message"]["content"], choice["message"].get("reasoning_content")) == ("nope", reasoning)
    assert choice["choice_probabilities"]["nope"] == pytest.approx(1)
