"""From a request's JSON Schema to the one that llguidance enforces. The finished answer is checked for the rest."""

import copy
import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import unquote

from inferq_shared.errors import InferqError
from inferq_shared.limits import MAX_REFERENCE_DEPTH, MAX_REGEX_CHARS, MAX_SCHEMA_CHARS
from inferq_shared.protocol.text.lark import json_lark, verdict_on
from inferq_shared.protocol.text.patterns import is_regular, string_lark, widened
from inferq_shared.protocol.text.requests import Schema

_DATA_KEYWORDS = {"const", "default", "enum", "examples"}
_NAMING_KEYWORDS = {"$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties", "properties"}
_ANNOTATIONS = {"$comment", "default", "description", "examples", "title"}
# llguidance lacks these, and says so only of those that belong to the schema's own draft.
_UNENFORCED = {
    *("contains", "dependencies", "dependentRequired", "dependentSchemas", "if", "not", "propertyNames"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef"),
}
# With any of these, a schema may allow properties that it does not list.
_OPENING_KEYWORDS = {
    *("additionalProperties", "patternProperties", "unevaluatedProperties", "minProperties", "propertyNames"),
    *("$ref", "allOf", "anyOf", "oneOf", "if", "const", "enum"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}
_NUMERIC_KEYWORDS = ("multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")


class Enforced(NamedTuple):
    schema: Schema
    # Every answer that the grammar allows fits the request's own schema.
    exact: bool


def enforced(param: str, schema: Schema) -> Enforced:
    """Raises InferqError if the schema is past a limit. The result is shared, and must not be changed."""
    text = json.dumps(schema, ensure_ascii=False)
    require_within(param, "the schema's length", len(text), MAX_SCHEMA_CHARS)
    return _enforced(param, text)


def closed(schema: Schema) -> Schema:
    """With no properties but those that it lists, unless it asks for more. JSON Schema allows more by default."""
    listed, needed = schema.get("properties", {}), schema.get("required", [])
    all_listed = isinstance(listed, dict) and isinstance(needed, list) and set(map(str, needed)) <= set(listed)
    return {**schema, "additionalProperties": False} if all_listed and not _OPENING_KEYWORDS & schema.keys() else schema


def subschemas(value: Any) -> Iterator[Schema]:
    """The caller may change each before it is entered. A reference may lead anywhere, so unknown keywords count too."""
    if isinstance(value, dict):
        yield value
        for keyword, item in value.items():
            if keyword in _NAMING_KEYWORDS and isinstance(item, dict):
                yield from subschemas(list(item.values()))
            elif keyword not in _DATA_KEYWORDS:
                yield from subschemas(item)
    elif isinstance(value, list):
        for item in value:
            yield from subschemas(item)


def referenced(reference: Any, root: Schema) -> Any:
    """What a JSON pointer into the same schema leads to, or None."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    node: Any = root
    for step in unquote(reference).split("/")[1:]:
        children = {str(n): child for n, child in enumerate(node)} if isinstance(node, list) else node
        node = children.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(children, dict) else None
    return node


def is_known_format(name: Any) -> bool:
    return isinstance(name, str) and verdict_on(string_lark("format", name)).exact


def require_within(param: str, what: str, size: int, limit: int) -> None:
    if size > limit:
        raise InferqError(f"{param}: {what} is {size}, and the limit is {limit}.", "invalid_schema", param)


@lru_cache(256)
def _enforced(param: str, text: str) -> Enforced:
    root: Schema = json.loads(text)
    _require_within_limits(param, root)
    _require_checkable(param, root)
    allows_more = False
    if not verdict_on(json_lark(root)).exact:
        allows_more = _Rewriter(root, text).rewrite()
        # Its references may now lie deeper.
        _require_within_limits(param, root)
    allows_more |= any(_UNENFORCED & node.keys() for node in subschemas(root))
    return Enforced(root, exact=not allows_more and verdict_on(json_lark(root)).exact)


def _require_within_limits(param: str, root: Schema) -> None:
    deepest: dict[tuple[int, str], int] = {}
    for node, depth, base in _objects(root, 1, root):
        if isinstance(reference := node.get("$ref"), str):
            deepest[id(base), reference] = max(depth, deepest.get((id(base), reference), 0))
        keyed = node.get("patternProperties")
        for pattern in [node.get("pattern"), *(keyed if isinstance(keyed, dict) else ())]:
            if isinstance(pattern, str):
                require_within(param, "a pattern's length", len(pattern), MAX_REGEX_CHARS)
    require_within(param, "the total depth of the references", sum(deepest.values()), MAX_REFERENCE_DEPTH)


def _objects(value: Any, depth: int, base: Schema) -> Iterator[tuple[Schema, int, Schema]]:
    """Each object in a schema, with its depth and the object that its references are relative to."""
    if isinstance(value, dict):
        base = value if any(isinstance(value.get(name), str) for name in ("$id", "id")) else base
        yield value, depth, base
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _objects(item, depth + 1, base)


def _require_checkable(param: str, root: Schema) -> None:
    """For this pair, jsonschema runs the patterns itself, with no limit on their time."""
    if {"unevaluatedProperties", "patternProperties"} <= {
        key for node, _, _ in _objects(root, 1, root) for key in node
    }:
        message = f"{param}: unevaluatedProperties cannot be combined with patternProperties."
        raise InferqError(message, "invalid_schema", param)


class _Rewriter:
    """Changes a schema in place. Each step takes one subschema, and returns whether it now allows more than it did."""

    def __init__(self, root: Schema, text: str) -> None:
        self._root = root
        self._spare_chars = MAX_SCHEMA_CHARS - len(text)
        # Closing one part of a composed object would forbid the keys of its other parts.
        self._composes_objects = '"allOf"' in text
        self._refers_to_map_values = "/additionalProperties" in text

    def rewrite(self) -> bool:
        widened_any = False
        for node in subschemas(self._root):
            _drop_annotations(node)
            self._narrow_tagged_union(node)
            for step in (self._spell_out_property_names, _widen_pattern, _widen_pattern_properties, _drop_extremes):
                widened_any |= step(node)
        return widened_any

    def _narrow_tagged_union(self, node: Schema) -> None:
        """pydantic leaves a tag with a default optional, but needs it to pick the branch, and drops further keys."""
        tag, required, options = node.get("discriminator"), node.get("required", []), node.get("oneOf")
        name = tag.get("propertyName") if isinstance(tag, dict) else None
        if not isinstance(name, str) or not isinstance(required, list) or not isinstance(options, list):
            return
        node["required"] = required if name in required else [*required, name]
        for option in () if self._composes_objects or required or "properties" in node else options:
            branch = (
                referenced(option["$ref"], self._root)
                if isinstance(option, dict) and option.keys() == {"$ref"}
                else option
            )
            if isinstance(branch, dict) and isinstance(listed := branch.get("properties"), dict) and name in listed:
                branch |= closed(branch)

    def _spell_out_property_names(self, node: Schema) -> bool:
        """As pydantic and zod write a map. Any other `propertyNames` stays, for llguidance to pass over."""
        if not isinstance(names := node.get("propertyNames"), dict):
            return False
        if names.keys() - _ANNOTATIONS == {"$ref"} and isinstance(
            target := referenced(names["$ref"], self._root), dict
        ):
            names = target
        rules = {
            key: rule for key, rule in names.items() if key not in _ANNOTATIONS and (key, rule) != ("type", "string")
        }
        if not is_known_format(rules.get("format")):
            rules.pop("format", None)
        if rules:
            if not (members := self._members(node, rules)):
                return False
            node |= {**members, "additionalProperties": False}
        del node["propertyNames"]
        return len(rules) > 1

    def _members(self, node: Schema, rules: Schema) -> Schema | None:
        """The keywords that give a map these keys."""
        if {"properties", "patternProperties"} & node.keys() or self._refers_to_map_values:
            return None
        values = node.get("additionalProperties", True)
        if isinstance(listed := [rules["const"]] if "const" in rules else rules.get("enum"), list):
            # Maps within maps would grow exponentially.
            self._spare_chars -= len(json.dumps(listed)) + len(listed) * len(json.dumps(values))
            if self._spare_chars >= 0:
                return {"properties": {name: copy.deepcopy(values) for name in listed if isinstance(name, str)}}
        return {"patternProperties": {rules["pattern"]: values}} if isinstance(rules.get("pattern"), str) else None


def _drop_annotations(node: Schema) -> None:
    if isinstance(node.get("format"), str) and not is_known_format(node["format"]):
        del node["format"]
    if isinstance(dialect := node.get("$schema"), str) and not _compiles({"$schema": dialect}):
        del node["$schema"]


def _widen_pattern(node: Schema) -> bool:
    if not isinstance(pattern := node.get("pattern"), str):
        return False
    node["pattern"] = widened(pattern)
    return bool(node["pattern"] != pattern)


def _widen_pattern_properties(node: Schema) -> bool:
    """llguidance needs patterns that are regular, and that no key matches two of."""
    if not isinstance(keyed := node.get("patternProperties"), dict):
        return False
    node["patternProperties"] = wider = {widened(pattern): values for pattern, values in keyed.items()}
    disjoint = len(wider) == len(keyed) and _compiles({"patternProperties": dict.fromkeys(wider, True)})
    if disjoint or not all(map(is_regular, wider)):
        return wider.keys() != keyed.keys()
    del node["patternProperties"]
    node["additionalProperties"] = {"anyOf": [*keyed.values(), node.get("additionalProperties", True)]}
    return True


def _drop_extremes(node: Schema) -> bool:
    """Numbers such as the largest float, for which llguidance cannot make a pattern."""
    numbers = {key: node[key] for key in _NUMERIC_KEYWORDS if type(node.get(key)) in (int, float)}
    extreme = [key for key, number in numbers.items() if not _compiles({"type": "number", key: number})]
    for keyword in extreme:
        del node[keyword]
    return bool(extreme)


def _compiles(schema: Schema) -> bool:
    return not verdict_on(json_lark(schema)).problem
