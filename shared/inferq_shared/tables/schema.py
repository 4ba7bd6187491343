"""The JSON Schema of a table's answers."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from inferq_shared import jsontext
from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Json
from inferq_shared.protocol.text.rewriting import referenced
from inferq_shared.tables.formats.text import read_text

# The keywords whose schemas each describe a value of their own, by name or by place.
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_BY_PLACE = ("items", "prefixItems", "additionalItems", "additionalProperties")
_UNIONS = ("anyOf", "oneOf")
# With one of these, the author has said which further keys an object may have.
_OTHER_KEYS = {"additionalProperties", "unevaluatedProperties", "propertyNames", "minProperties"}


def read_schema(given: Path | Json) -> Json:
    """The schema as the model is told it. Only its top level is closed, which keeps it short."""
    schema = _parse(given) if isinstance(given, Path) else given
    keywords = {"type", "properties", "enum", "$ref", "anyOf", "oneOf", "allOf"}
    if not isinstance(schema, dict) or not keywords & schema.keys():
        name = given if isinstance(given, Path) else "The schema"
        example = '{"properties": {"stars": {"type": "integer"}}}'
        raise InferqError(f"{name} is not a JSON Schema. One looks like {example}.")
    jsontext.require_storable(schema)
    if isinstance(schema.get("properties"), dict):
        # Each property is a column to fill, and any other would have nowhere to go.
        return {"type": "object", "required": list(schema["properties"]), "additionalProperties": False, **schema}
    return schema


def closed(schema: Json) -> Json:
    """A copy in which an object that lists its properties has no others, at any depth. A map stays open."""
    # Unlike deepcopy, this parts the places that share one dict.
    root: Json = json.loads(json.dumps(schema))
    values = [(node, _parts(node, root)) for node in _values(root)]
    # Closing one part of a composed object would forbid the keys of its other parts.
    extended = {id(part) for _, parts in values if sum(map(_lists_keys, parts)) > 1 for part in parts[1:]}
    closable = [
        (node, parts)
        for node, parts in values
        if id(node) not in extended
        and any(part.get("properties") and _lists_keys(part) for part in parts)
        and not any(_OTHER_KEYS & part.keys() for part in parts)
    ]
    closed_ids = {id(node) for node, _ in closable}
    for node, parts in closable:
        # A mere reference is closed by its target.
        if not any(id(part) in closed_ids for part in parts[1:]):
            _close(node, parts)
    return root


def is_real(schema: Any) -> bool:
    """Whether a property holds a number that need not be whole, or null."""
    branches = [branch for node in _schemas(schema) for branch in _under(node, *_UNIONS) or [node]]
    return [branch.get("type") for branch in branches if branch.get("type") != "null"] in (
        ["number"],
        [["number", "null"]],
    )


def _parse(path: Path) -> Any:
    text = read_text(path)
    try:
        return jsontext.parse(text.encode())
    except InferqError as error:
        raise error.prefixed(f"{path}: ") from None


def _close(node: Json, parts: list[Json]) -> None:
    if not isinstance(own := node.setdefault("properties", {}), dict):
        return
    if not any("required" in part for part in parts):
        # A reference may lead back to this object, and requiring it would leave the answer no way to end.
        node["required"] = [name for name, value in own.items() if '"$ref"' not in json.dumps(value)]
    for part in parts:
        for keyword in ("properties", "required"):
            names = part[keyword] if isinstance(part.get(keyword), dict | list) else ()
            own |= {name: True for name in names if isinstance(name, str) and name not in own}
        if part is not node and isinstance(patterns := part.get("patternProperties"), dict):
            node["patternProperties"] = dict.fromkeys(patterns, True) | node.get("patternProperties", {})
    node.setdefault("type", "object")
    node["additionalProperties"] = False


def _values(node: Json) -> Iterator[Json]:
    """The node and every schema within it. Conditions, constants and examples are not among them."""
    yield node
    named = [child for key in _BY_NAME if isinstance(node.get(key), dict) for child in node[key].values()]
    for child in [*_schemas(named), *_under(node, *_BY_PLACE, *_UNIONS, "allOf")]:
        yield from _values(child)


def _parts(node: Json, root: Json) -> list[Json]:
    """The node, and the other schemas that describe the same object."""
    parts = [node]

    def add(keywords: tuple[str, ...]) -> None:
        # The list grows as it is read.
        for part in parts:
            for other in [*_schemas(referenced(part.get("$ref"), root)), *_under(part, *keywords)]:
                if not any(other is known for known in parts):
                    parts.append(other)

    add(("allOf",))
    # Beside listed properties, a union's branches add to them. Alone, each is an object of its own.
    if any(map(_lists_keys, parts)):
        add(("allOf", *_UNIONS, "then", "else"))
    return parts


def _lists_keys(node: Json) -> bool:
    return isinstance(node.get("properties"), dict) or "required" in node


def _under(node: Json, *keywords: str) -> list[Json]:
    return [child for keyword in keywords for child in _schemas(node.get(keyword))]


def _schemas(value: Any) -> list[Json]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]
