"""How --schema is closed. Each schema goes through a request, and so is also compiled."""

import copy
import json

import pytest
from jsonschema import Draft202012Validator

from inferq_shared.protocol.text import schemas
from inferq_shared.tables.schema import read_schema
from tabular import bodies, rows

NAME = {"type": "object", "properties": {"name": {"type": "string"}}}
AGE = {"type": "object", "properties": {"age": {"type": "integer"}}}
REFERENCE = {"$ref": "#/$defs/Name"}
GOOD, BOTH, INVENTED = {"name": "a"}, {"name": "a", "age": 1}, {"name": "a", "invented": 1}


@pytest.fixture
def sent(tmp_path):
    def sent(schema):
        given = copy.deepcopy(schema)
        (body,) = bodies(rows(tmp_path / "a.csv", "text\na", schema=given))
        assert given == schema
        return Draft202012Validator(body["guided_json"])

    return sent


@pytest.mark.parametrize(
    ("inner", "good", "bad"),
    [
        (NAME, GOOD, INVENTED),
        (NAME, GOOD, {}),
        ({"properties": NAME["properties"]}, GOOD, "no object"),
        ({**NAME, "required": []}, {}, INVENTED),
        ({**NAME, "type": ["object", "null"]}, None, INVENTED),
        ({**NAME, "required": ["name", "age"]}, BOTH, {**BOTH, **INVENTED}),
        ({"type": "array", "items": NAME}, [GOOD], [INVENTED]),
        ({"type": "array", "prefixItems": [NAME]}, [GOOD], [INVENTED]),
        (REFERENCE, GOOD, INVENTED),
        ({"allOf": [REFERENCE]}, GOOD, INVENTED),
        ({"anyOf": [REFERENCE, AGE, {"type": "null"}]}, {"age": 1}, BOTH),
        ({"allOf": [REFERENCE, AGE]}, BOTH, {**BOTH, **INVENTED}),
        ({**REFERENCE, **AGE}, BOTH, {**BOTH, **INVENTED}),
        ({**NAME, "anyOf": [AGE, {"required": ["name"]}]}, BOTH, INVENTED),
        ({"type": "object", "additionalProperties": NAME}, {"any": GOOD}, {"any": INVENTED}),
        ({"type": "object", "properties": {"items": NAME, "type": {"const": NAME}}}, {"items": GOOD, "type": NAME}, {}),
    ],
)
def test_an_object_at_any_depth_has_its_own_properties_and_no_others(sent, inner, good, bad):
    schema = sent({"properties": {"x": inner}, "$defs": {"Name": NAME}})
    assert (schema.is_valid({"x": good}), schema.is_valid({"x": bad})) == (True, False)


@pytest.mark.parametrize(
    "inner",
    [
        {"type": "object"},
        {"type": "object", "properties": {}},
        {**NAME, "additionalProperties": True},
        {**NAME, "additionalProperties": {"type": "integer"}},
        {**NAME, "patternProperties": {"^inv": {"type": "integer"}}},
        {"type": "object", "required": ["name"]},
    ],
)
def test_a_map_and_an_object_that_is_declared_open_stay_open(sent, inner):
    assert sent({"properties": {"x": inner}}).is_valid({"x": INVENTED})


def test_a_definition_that_is_extended_is_still_closed_where_it_stands_alone(sent):
    schema = sent({"properties": {"x": REFERENCE, "y": {"allOf": [REFERENCE, AGE]}}, "$defs": {"Name": NAME}})
    assert (schema.is_valid({"x": GOOD, "y": BOTH}), schema.is_valid({"x": BOTH, "y": BOTH})) == (True, False)


def test_a_recursive_object_can_end(sent):
    node = {"type": "object", "properties": {"name": {"type": "string"}, "next": {"$ref": "#/$defs/Node"}}}
    schema = sent({"type": "array", "items": {"$ref": "#/$defs/Node"}, "$defs": {"Node": node}})
    assert (schema.is_valid([{**GOOD, "next": GOOD}]), schema.is_valid([{**GOOD, "next": INVENTED}])) == (True, False)


def test_a_schema_that_compiles_only_while_open_is_sent_open_with_a_remark(sent, monkeypatch, caplog):
    schema = {"properties": {"x": NAME}}
    monkeypatch.setattr(schemas, "MAX_SCHEMA_CHARS", len(json.dumps(read_schema(schema))))
    assert (sent(schema).is_valid({"x": INVENTED}), "cannot be closed" in caplog.text) == (True, True)
