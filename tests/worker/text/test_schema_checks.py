"""A finished answer fits the whole of its schema, or the job fails."""

import json
import threading
import time
from datetime import date
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import AnyUrl, Base64Str, BaseModel, Field, SecretStr, TypeAdapter, create_model

from faulty_server import FaultyServer
from in_process import InProcess
from inferq_shared.errors import InferqError
from inferq_shared.limits import MAX_SAMPLINGS
from inferq_shared.protocol.kinds import CHAT
from inferq_shared.protocol.text.constraints import is_exact
from inferq_worker.text.output import validation
from inferq_worker.text.output.json_schema import first_problem
from scripted import chat

# The model says "a", and a sampled letter is any of the 26.
NOT_A = {"type": "string", "not": {"const": "a"}}
LETTER = ('"', {"random": 1}, '"')
DRAFT_4 = "http://json-schema.org/draft-04/schema#"


class Size(Enum):
    SMALL = "s"
    LARGE = "l"


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    age: int


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    age: int


class Litter(BaseModel):
    kind: Literal["litter"] = "litter"
    first: "Annotated[Litter | Cat, Field(discriminator='kind')]"


def content(*items, **fields):
    return InProcess().choice(chat(*items, **fields))["message"]["content"]


def problem(value, schema, seconds=60):
    return first_problem(value, schema, time.thread_time() + seconds)


@pytest.mark.parametrize(
    ("annotation", "wish", "written"),
    [
        (dict[Size, int], '{"l": 2}', '{"l": 2}'),
        (dict[Size, int], '{"x": 2}', '{"l": 2}'),
        (dict[Literal["k"], int], '{"x": 2}', '{"k": 2}'),
        (dict[date, int], '{"2024-01-0x": 2}', '{"2024-01-01": 2}'),
        (
            Litter,
            '{"kind": "litter", "first": {"xxxx": "cat", "age": 3}}',
            '{"kind": "litter", "first": {"kind": "cat", "age": 3}}',
        ),
        (Path, '"/tmp"', '"/tmp"'),
        (SecretStr, '"open"', '"open"'),
        (Base64Str, '"YQ=="', '"YQ=="'),
        (AnyUrl, '"a:b"', '"a:b"'),
        (Decimal, '"1.50"', '"1.50"'),
        (set[int], "[1, 2]", "[1, 2]"),
        (tuple[date, bool], '["2024-02-29", true]', '["2024-02-29", true]'),
        (Annotated[str, Field(pattern=r"^\b[a-z]{2}\b$")], '"a!"', '"aa"'),
        (Annotated[float, Field(le=1.7976931348623157e308)], "2.5", "2.5"),
        (Annotated[Dog | Cat, Field(discriminator="kind")], '{"xxxx": "cat", "age": 3}', '{"kind": "cat", "age": 3}'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_pydantic_generates_is_taken_and_pydantic_accepts_the_answer(annotation, wish, written):
    model = create_model("Reply", value=annotation)
    answer = content(f'{{"value": {wish}}}', guided_json=model.model_json_schema())
    assert answer == f'{{"value": {written}}}'
    model.model_validate_json(answer)


def test_a_recursive_model_may_be_a_functions_parameters():
    arguments = '{"kind": "litter", "first": {"kind": "cat", "age": 3}}'
    tools = [{"type": "function", "function": {"name": "f", "parameters": Litter.model_json_schema()}}]
    body = chat(f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>', tools=tools)
    (call,) = InProcess().choice(body | {"tool_choice": "required"})["message"]["tool_calls"]
    assert call["function"]["arguments"] == arguments


def test_a_tagged_branch_has_no_keys_that_pydantic_would_drop():
    schema = TypeAdapter(Annotated[Dog | Cat, Field(discriminator="kind")]).json_schema()
    wish = '{"kind": "cat", "age": 3, "more": 1}'
    assert content(wish, guided_json=schema, logit_bias={ord("}"): 1}) == '{"kind": "cat", "age": 3}'


@pytest.mark.parametrize(
    ("schema", "answer", "exact"),
    [
        ({"propertyNames": {"type": "string"}, "additionalProperties": {"type": "null"}}, '{"a": null}', True),
        ({"propertyNames": {"enum": ["a"]}, "additionalProperties": {}, "required": ["a"]}, '{"a": 1}', True),
        ({"propertyNames": {"pattern": "^a", "type": "string"}}, '{"ab": 1}', True),
        ({"propertyNames": {"maxLength": 1}}, '{"a": 1}', True),
        ({"propertyNames": {"not": {"const": "b"}}}, '{"a": 1}', False),
        ({"anyOf": [{"not": {}}, {"type": "null"}]}, "null", True),
        ({"format": "base64", "contentEncoding": "base64", "pattern": "^$|^[A-Za-z]{2}==$"}, '"YQ=="', True),
        ({"format": "duration", "pattern": r"^P(?!.*W)(?=\d)(\d+M)?(\d+D)?$"}, '"P3D"', False),
        ({"format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z.]+$"}, '"a@b.org"', False),
        ({"pattern": r"^(.)\1$"}, '"aa"', False),
        ({"patternProperties": {"^(?!_)": {"type": "null"}}, "additionalProperties": False}, '{"a": null}', False),
        ({"patternProperties": {"a": {"type": "number"}, "b": {"minimum": 1}}}, '{"ab": 1}', False),
        ({"oneOf": [{"required": ["a"]}, {"required": ["b"]}], "type": "object"}, '{"a": 1}', False),
        ({"$schema": DRAFT_4, "if": {"type": "string"}, "then": False}, "true", False),
        ({"$schema": "https://example.org/ours", "type": "null"}, "null", True),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_zod_and_people_write_is_taken(schema, answer, exact):
    assert content(answer, guided_json=schema) == answer
    assert is_exact(CHAT.parse(chat(guided_json=schema))) == exact


@pytest.mark.parametrize(
    ("schema", "fitting", "misfit"),
    [
        ({"multipleOf": 0.1}, 0.3, 0.35),
        ({"minimum": 1, "exclusiveMinimum": True}, 2, 1),
        ({"exclusiveMaximum": 1, "maximum": 1}, 0, 1),
        ({"items": [{"type": "null"}], "additionalItems": False}, [None], [None, None]),
        ({"prefixItems": [{}], "items": {"type": "null"}}, [1, None], [1, 1]),
        ({"uniqueItems": True}, [1, True, {"a": 1}, {"a": True}], [{"a": 1, "b": []}, {"b": [], "a": 1.0}]),
        ({"dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
        ({"type": "string", "nullable": True}, None, 1),
        ({"format": "date"}, "2024-02-29", "2023-02-29"),
        ({"format": "ipv4"}, "1.2.3.4", "1.2.3"),
        ({"pattern": r"^\d$"}, "1", "1\n"),
        ({"pattern": r"^[\w-.]\W$"}, "-é", "é-"),
        ({"pattern": "^(?!a)"}, "b", "a"),
        ({"patternProperties": {"^a": {}}, "additionalProperties": False}, {"ab": 1}, {"ba": 1}),
        ({"allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": False}, {"a": 1}, {"b": 1}),
        ({"$schema": DRAFT_4, "oneOf": [{"const": 1}, {"const": 2}]}, 1, 3),
        ({"$schema": DRAFT_4, "items": {"$ref": "#x"}, "definitions": {"x": {"id": "#x", "minimum": 1}}}, [1], [0]),
    ],
)
def test_a_schema_is_read_in_any_drafts_spelling(schema, fitting, misfit):
    assert problem(fitting, schema) is None
    assert problem(misfit, schema).startswith("at $")


@given(st.text())
def test_a_pattern_sees_any_text_as_it_is(text):
    assert problem(text, {"pattern": f"^(?s:.{{{len(text)}}})$"}) is None
    assert problem(text + "a", {"pattern": f"^(?s:.{{{len(text)}}})$"})


def doubling(keyword):
    links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(40)}
    twice = {n: {keyword: [link, link] if keyword == "anyOf" else {"a": link, "b": link}} for n, link in links.items()}
    return {"$defs": {**twice, "40": {"type": "null"}}, "$ref": "#/$defs/0"}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": r"^(?=a)(a|aa|a?a)+\1$"}, "a" * 200 + "!"),
        (doubling("anyOf"), 1),
        ({"unevaluatedProperties": False, **doubling("dependentSchemas")}, {"a": 1, "b": 1}),
        ({"default": {"$schema": DRAFT_4, "pattern": r"^(?=a)(a|aa|a?a)+\1$"}, "$ref": "#/default"}, "a" * 200 + "!"),
    ],
    ids=["backtracking", "alternatives", "unevaluated", "another draft"],
)
def test_a_check_that_would_take_for_ever_is_given_up(schema, value):
    with pytest.raises(InferqError, match="takes longer than"):
        problem(value, schema, seconds=0.05)


def test_a_reference_to_a_server_is_never_fetched():
    server = FaultyServer().start()
    try:
        for schema in ({"$ref": f"{server.url}/models"}, {"not": {"$ref": f"{server.url}/models"}}):
            with pytest.raises(InferqError) as refusal:
                content("1", guided_json=schema)
            assert refusal.value.code == "invalid_schema"
    finally:
        server.stop()
    assert server.keys == []


def test_other_jobs_run_while_an_answer_is_checked(monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(validation, "first_problem", lambda *_: None if release.wait(60) else "never released")
    model = InProcess()
    checked = model.submit(chat("1", guided_json={"type": "integer"}))
    assert model.choice(chat("a longer answer"))["message"]["content"] == "a longer answer"
    assert not checked.outcome.done()
    release.set()
    assert model.result(checked)["choices"][0]["message"]["content"] == "1"


def test_a_misfit_is_sampled_again_reproducibly_and_no_subscriber_hears_it():
    model = InProcess()
    first, again = (model.run(chat(*LETTER, guided_json=NOT_A, n=2)) for _ in range(2))
    assert [json.loads(choice["message"]["content"]) != "a" for choice in first["choices"]] == [True, True]
    assert (first["choices"], model.published) == (again["choices"], [])
    assert first["usage"]["completion_tokens"] == 2 * 2 * len('"a"')


def test_an_answer_that_never_fits_fails_with_the_reason():
    schema = {"properties": {"tags": {"uniqueItems": True}}}
    with pytest.raises(
        InferqError, match=rf"at \$.tags: \[1, 1\] has repeated items.*{MAX_SAMPLINGS} times"
    ) as failure:
        content('{"tags": [1, 1]}', guided_json=schema)
    assert (failure.value.code, failure.value.status) == ("invalid_answer", 422)


def test_a_streamed_misfit_fails_at_once():
    model = InProcess()
    with pytest.raises(InferqError, match="had been streamed"):
        model.run(chat(*LETTER, guided_json=NOT_A, stream=True))
    assert "".join(delta["content"] for delta in model.published) == '"a"'


def test_a_job_whose_schema_is_enforced_whole_is_still_heard_as_it_is_written():
    model = InProcess()
    model.run(chat('"abc"', guided_json={"type": "string", "format": "path"}))
    assert [delta["content"] for delta in model.published] == list('"abc"')


@pytest.mark.parametrize(("tool", "fields"), [({"strict": True}, {}), ({}, {"tool_choice": "required"})])
def test_a_calls_arguments_are_checked_too(tool, fields):
    function = {"name": "f", "parameters": {"properties": {"x": NOT_A}}, **tool}
    said = ('<tool_call>\n{"name": "f", "arguments": {"x": ', *LETTER, "}}\n</tool_call>")
    choice = InProcess().choice(chat(*said, tools=[{"type": "function", "function": function}], **fields))
    assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"])["x"] != "a"


@pytest.mark.parametrize("cut", [{"max_tokens": 2}, {"stop": "b"}, {"stop_token_ids": [ord("b")]}])
def test_an_answer_that_the_request_cuts_short_is_not_checked(cut):
    assert content('"ab"', guided_json=NOT_A, **cut) == '"a'


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"guided_json": {"type": "thing"}}, "Invalid type: thing$"),
        ({"guided_json": {"pattern": "(["}}, "unclosed character class$"),
        ({"guided_json": {"pattern": "(?=a)(a{1000}){1000}"}}, "look-behind, is not supported$"),
        ({"guided_json": {"type": "integer", "minimum": 2, "maximum": 1}}, r"greater than maximum \(1\)$"),
        ({"guided_json": {"unevaluatedProperties": False, "patternProperties": {"a": {}}}}, "cannot be combined"),
        ({"guided_regex": "a(?<=a)"}, "is not supported$"),
        ({"guided_json": {"$ref": "#"}}, "cannot be met"),
    ],
)
def test_a_refusal_gives_the_reason_and_nothing_of_the_grammar(fields, reason):
    with pytest.raises(InferqError, match=reason) as refusal:
        content("1", **fields)
    assert [word for word in ("%json", "start:", "x-guidance", "\n", "^^") if word in refusal.value.message] == []


KEYWORDS = ["$ref", "$schema", "additionalProperties", "const", "discriminator", "enum", "format", "items", "maxLength"]
KEYWORDS += ["minimum", "multipleOf", "not", "oneOf", "pattern", "patternProperties", "properties", "propertyName"]
KEYWORDS += ["propertyNames", "required", "type", "uniqueItems"]
WORDS = ["#", "#/not", "#/oneOf/0", "(", "(?!a)", "a", "date", "object", "string", "", 0, -1, 1e308, True, False, None]
JUNK = st.recursive(
    st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS), inner),
)


@settings(max_examples=200)
@given(st.dictionaries(st.sampled_from(KEYWORDS), JUNK, max_size=3), JUNK)
def test_a_malformed_schema_gets_a_verdict_or_a_refusal_and_never_a_crash(schema, value):
    try:
        CHAT.validate(CHAT.parse(chat(guided_json=schema)))
        verdict = problem(value, schema, seconds=1)
    except InferqError as refusal:
        assert (refusal.code, "%json" in refusal.message) == ("invalid_schema", False)
    else:
        assert verdict is None or verdict.startswith("at $")


def test_maps_within_maps_do_not_make_the_grammar_grow_without_bound():
    schema = {"type": "null"}
    for _ in range(40):
        schema = {"type": "object", "propertyNames": {"enum": list("abc")}, "additionalProperties": schema}
    assert content('{"a": {}}', guided_json=schema) == '{"a": {}}'
