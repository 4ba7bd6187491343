"""What a tool's schema says of a value, for formats that are not JSON."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from inferq_shared.protocol.text.requests import Schema

TYPES = ("string", "integer", "number", "boolean", "null", "object", "array")
_PYTHON_TYPES = dict(zip((str, int, float, bool, type(None), dict, list), TYPES, strict=True))
# A schema that nothing has checked may refer to itself, or branch without end.
_MAX_DEPTH = 12
_MAX_VISITS = 2000


def type_of(value: Any) -> str:
    return _PYTHON_TYPES[type(value)]


def branches(schema: Any, root: Schema) -> list[Schema]:
    """The schema as alternatives that each have one `type`. Keywords that this cannot merge stay as they are."""
    return [branch for branch in islice(_branches(schema, root, _MAX_DEPTH), _MAX_VISITS) if branch]


def member(schemas: list[Schema], key: str, root: Schema) -> list[Schema]:
    """The branches of a property of any of these objects, or of an item of any of these lists."""
    found = []
    for schema in schemas:
        if schema["type"] == "array":
            found.append(schema.get("items"))
        elif schema["type"] == "object":
            listed = schema.get("properties")
            found.append(
                listed[key] if isinstance(listed, dict) and key in listed else schema.get("additionalProperties")
            )
    return branches({"anyOf": [schema for schema in found if isinstance(schema, dict)] or [{}]}, root)


def with_sorted_properties(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(with_sorted_properties, schema))
    if not isinstance(schema, dict):
        return schema
    schema = {keyword: with_sorted_properties(value) for keyword, value in schema.items()}
    if isinstance(listed := schema.get("properties"), dict):
        schema["properties"] = {key: listed[key] for key in sorted(listed, key=str.lower)}
    return schema


def _branches(schema: Any, root: Schema, depth: int) -> Iterator[Schema | None]:
    """Yields None at each visit, so that the caller can bound the work."""
    yield None
    if schema is False or not depth:
        return
    schema = schema if isinstance(schema, dict) else {}
    for keyword in ("$ref", "allOf", "anyOf", "oneOf"):
        rest = {name: value for name, value in schema.items() if name != keyword}
        options = _options(keyword, schema[keyword], root) if keyword in schema else []
        if options and not any(_conflicts(rest, option) for option in options):
            for option in options:
                yield from _branches({**option, **rest}, root, depth - 1)
            return
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    declared = schema.get("type")
    types = [name for name in TYPES if not declared or name in (declared if isinstance(declared, list) else [declared])]
    for name in [*(types or TYPES), *(["null"] if schema.get("nullable") is True else [])]:
        if not isinstance(values, list):
            yield {keyword: value for keyword, value in schema.items() if keyword != "enum"} | {"type": name}
        elif fitting := [value for value in values if fits(value, {name})]:
            yield {**schema, "type": name, "enum": fitting}


def fits(value: Any, types: set[str]) -> bool:
    return type_of(value) in types or (type_of(value) == "integer" and "number" in types)


def _options(keyword: str, value: Any, root: Schema) -> list[Schema]:
    if keyword == "$ref":
        target: Any = root if str(value).startswith("#") else None
        for step in str(value).split("/")[1:]:
            target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        return [target] if isinstance(target, dict) else []
    if not isinstance(value, list) or (keyword == "allOf" and len(value) != 1):
        return []
    return [option if isinstance(option, dict) else {} for option in value if option is not False]


def _conflicts(one: Schema, other: Schema) -> bool:
    shared = (one.keys() & other.keys()) - {"title", "description", "default", "examples"}
    return any(one[keyword] != other[keyword] for keyword in shared)
