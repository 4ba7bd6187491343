"""What the gateway takes and refuses before a model sees it."""

import json
import re
from pathlib import Path

import pytest
from pydantic import AliasChoices

from inferq_shared import jsontext, limits
from inferq_shared.errors import InferqError
from inferq_shared.protocol.body import Body
from inferq_shared.protocol.kinds import CHAT
from inferq_shared.protocol.text import messages, requests
from inferq_shared.protocol.text.constraints import require_compilable

USER = {"role": "user", "content": "a"}


def admit(**fields):
    request = CHAT.parse({"messages": [USER], **fields})
    require_compilable(request)
    return request


def nested(inner, depth):
    for _ in range(depth):
        inner = {"type": "array", "items": inner}
    return inner


def chain(links, depth=0):
    definitions = {f"d{n}": nested({"$ref": f"#/$defs/d{n + 1}"}, depth) for n in range(links)}
    return {"$defs": {**definitions, f"d{links}": {"type": "null"}}, "$ref": "#/$defs/d0"}


def tools(count, parameters):
    return [{"type": "function", "function": {"name": f"f{n}", "parameters": parameters}} for n in range(count)]


@pytest.mark.parametrize(
    ("fields", "param", "limit"),
    [
        ({"guided_json": chain(1500)}, "guided_json", limits.MAX_REFERENCE_DEPTH),
        ({"guided_json": chain(40, depth=50)}, "guided_json", limits.MAX_REFERENCE_DEPTH),
        ({"guided_json": {"properties": {str(n): {} for n in range(15_000)}}}, "guided_json", limits.MAX_SCHEMA_CHARS),
        ({"guided_json": {"pattern": "a?" * 9000}}, "guided_json", limits.MAX_REGEX_CHARS),
        ({"guided_json": {"patternProperties": {"a?" * 9000: {}}}}, "guided_json", limits.MAX_REGEX_CHARS),
        ({"guided_regex": "a?" * 9000}, "guided_regex", limits.MAX_REGEX_CHARS),
        ({"guided_choice": ["a" * 1000] * 300}, "guided_choice", limits.MAX_GRAMMAR_CHARS),
        (
            {"tools": tools(9, {"title": "a" * 60_000}), "tool_choice": "required"},
            "tools.f4.parameters",
            limits.MAX_GRAMMAR_CHARS,
        ),
        ({"messages": [USER] * 10_001}, "messages", limits.MAX_MESSAGES),
        (
            {"messages": [{**USER, "content": [{"type": "text", "text": "a"}] * 1025}]},
            "messages[0].content",
            limits.MAX_PARTS,
        ),
    ],
)
def test_a_request_past_a_limit_is_refused_with_the_field_and_the_limit(fields, param, limit):
    with pytest.raises(InferqError, match=str(limit)) as refusal:
        admit(**fields)
    assert (refusal.value.status, refusal.value.param) == (400, param)


@pytest.mark.parametrize(
    "schema",
    [chain(340), chain(19, depth=50), {**chain(1), "prefixItems": [{"$ref": "#/$defs/d0"}] * 900}],
    ids=["long", "deep", "repeated"],
)
def test_references_up_to_the_limit_compile(schema):
    assert admit(guided_json=schema).guided_json == schema


def test_json_is_taken_up_to_its_depth_limit():
    def lists(depth):
        return jsontext.parse(b"[" * depth + b"]" * depth)

    jsontext.require_storable(lists(limits.MAX_JSON_DEPTH))
    with pytest.raises(InferqError, match="100 levels"):
        jsontext.require_storable(lists(limits.MAX_JSON_DEPTH + 1))


def test_a_schema_may_come_as_text():
    assert admit(structured_outputs={"json": json.dumps(chain(1))}).structured_outputs.definition == chain(1)
    with pytest.raises(InferqError, match="guided_json"):
        admit(guided_json="{cut")


def test_other_servers_fields_are_taken_only_when_they_ask_for_nothing():
    assert admit(mirostat=0, truncation_side="left", extra_body={}, typical_p=1.0) == admit()
    with pytest.raises(InferqError, match="mirostat"):
        admit(mirostat=1)


def test_the_reference_names_every_field():
    page = (Path(__file__).parents[2] / "docs" / "text.md").read_text("utf-8").replace("```", "")
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", page))))
    bodies = [item for module in (messages, requests) for item in vars(module).values() if isinstance(item, type)]
    names = set()
    for body in (body for body in bodies if issubclass(body, Body)):
        names |= body.ignored | body.neutral.keys()
        for name, field in body.model_fields.items():
            alias = field.validation_alias
            names.update(alias.choices if isinstance(alias, AliasChoices) else [alias or name])
    assert len(names) > 70
    assert names - documented == set()
