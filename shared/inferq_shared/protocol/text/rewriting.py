"""Puts the keywords that llguidance lacks in terms that it has, allowing as little more as can be."""

import copy
import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from inferq_shared.limits import MAX_SCHEMA_CHARS
from inferq_shared.protocol.text.lark import json_lark, verdict_on
from inferq_shared.protocol.text.patterns import FORMAT_PATTERNS, is_known_format, is_regular, widened
from inferq_shared.protocol.text.requests import Schema

_DATA_KEYWORDS = {"const", "default", "enum", "examples"}
_NAMING_KEYWORDS = {"$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties", "properties"}
_ANNOTATIONS = {"$comment", "default", "description", "examples", "title"}
# With any of these, a schema may allow properties that it does not list.
_OPENING_KEYWORDS = {
    *("additionalProperties", "patternProperties", "unevaluatedProperties", "minProperties", "propertyNames"),
    *("$ref", "allOf", "anyOf", "oneOf", "if", "const", "enum"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}
_NUMERIC_KEYWORDS = ("multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")


def closed(schema: Schema) -> Schema:
    """With no properties but those that it lists, unless it asks for more. JSON Schema allows more by default."""
    listed, needed = schema.get("properties", {}), schema.get("required", [])
    all_listed = isinstance(listed, dict) and isinstance(needed, list) and set(map(str, needed)) <= set(listed)
    return {**schema, "additionalProperties": False} if all_listed and not _OPENING_KEYWORDS & schema.keys() else schema


def without_pattern_properties(schema: Schema) -> Schema:
    """A wider copy, for an engine that would pass over them and leave a closed map no keys at all."""
    for node in subschemas(wider := copy.deepcopy(schema)):
        if isinstance(keyed := node.get("patternProperties"), dict):
            _allow_any_key(node, keyed)
    return wider


def subschemas(value: Any) -> Iterator[Schema]:
    """The caller may change them meanwhile. A reference may lead anywhere, so unknown keywords count too."""
    if isinstance(value, dict):
        yield value
        for keyword, item in list(value.items()):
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


class Rewriter:
    """Changes a schema in place. A step that may widen its subschema returns whether it has."""

    def __init__(self, root: Schema, text: str) -> None:
        self._root = root
        self._spare_chars = MAX_SCHEMA_CHARS - len(text)
        # Closing one part of a composed object would forbid the keys of its other parts.
        self._composes_objects = '"allOf"' in text
        self._refers_to_map_values = "/additionalProperties" in text

    def rewrite(self) -> bool:
        """Returns whether the schema now allows more than it did."""
        widened_any = False
        for node in subschemas(self._root):
            self._narrow_tagged_union(node)
            _drop_annotations(node)
            _spell_out_never(node)
            for step in (self._spell_out_property_names, _widen_pattern, _widen_pattern_properties, _drop_extremes):
                widened_any |= step(node)
        return widened_any

    def _resolved(self, node: Any) -> Any:
        """Its target, if it is only a reference."""
        is_reference = isinstance(node, dict) and node.keys() - _ANNOTATIONS == {"$ref"}
        return referenced(node["$ref"], self._root) if is_reference else node

    def _narrow_tagged_union(self, node: Schema) -> None:
        """pydantic leaves a tag with a default optional, but needs it to pick the branch, and drops further keys."""
        tag, options = node.get("discriminator"), node.get("oneOf")
        name = tag.get("propertyName") if isinstance(tag, dict) else None
        if not isinstance(name, str) or not isinstance(options, list):
            return
        extends_branches = self._composes_objects or {"properties", "required"} & node.keys()
        # In the branches, since llguidance takes no keyword beside a recursive union.
        for branch in map(self._resolved, options):
            if isinstance(branch, dict) and isinstance(listed := branch.get("properties"), dict) and name in listed:
                if isinstance(required := branch.get("required", []), list) and name not in required:
                    branch["required"] = [*required, name]
                branch |= {} if extends_branches else closed(branch)

    def _spell_out_property_names(self, node: Schema) -> bool:
        """As pydantic and zod write a map. Any other `propertyNames` stays, for llguidance to pass over."""
        if not isinstance(names := self._resolved(node.get("propertyNames")), dict):
            return False
        rules = {key: rule for key, rule in names.items() if key not in _ANNOTATIONS}
        if rules.get("type") == "string":
            del rules["type"]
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
        pattern = _key_pattern(rules)
        return {"patternProperties": {pattern: values}} if isinstance(pattern, str) else None


def _key_pattern(rules: Schema) -> Any:
    """For the rule that says most about a map's keys."""
    if "pattern" in rules:
        return rules["pattern"]
    if rules.get("format") in FORMAT_PATTERNS:
        return f"^{FORMAT_PATTERNS[rules['format']]}$"
    fewest, most = rules.get("minLength", 0), rules.get("maxLength", "")
    if {"minLength", "maxLength"} & rules.keys() and all(str(n).isdecimal() or n == "" for n in (fewest, most)):
        return rf"^[\s\S]{{{fewest},{most}}}$"
    return None


def _spell_out_never(node: Schema) -> None:
    """As zod writes the absence of an optional value. Passed over, it would allow anything."""
    if node.get("not") in ({}, True):
        del node["not"]
        node["enum"] = []


def _drop_annotations(node: Schema) -> None:
    if isinstance(node.get("format"), str) and not is_known_format(node["format"]):
        del node["format"]
    if isinstance(dialect := node.get("$schema"), str) and not _compiles({"$schema": dialect}):
        del node["$schema"]
    # llguidance takes these for rules, and can have none beside a recursive reference.
    if {"$ref", "anyOf", "oneOf"} & node.keys():
        for key in [key for key in node if key in ("deprecated", "discriminator") or key.startswith("x-")]:
            del node[key]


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
    _allow_any_key(node, keyed)
    return True


def _allow_any_key(node: Schema, keyed: Schema) -> None:
    del node["patternProperties"]
    values = [rule for rule in (*keyed.values(), node.get("additionalProperties", True)) if rule is not False]
    node["additionalProperties"] = True if True in values else {"anyOf": values} if values else False


def _drop_extremes(node: Schema) -> bool:
    """Numbers such as the largest float, for which llguidance cannot make a pattern."""
    numbers = {key: node[key] for key in _NUMERIC_KEYWORDS if type(node.get(key)) in (int, float)}
    extreme = [key for key, number in numbers.items() if not _compiles({"type": "number", key: number})]
    for keyword in extreme:
        del node[keyword]
    return bool(extreme)


def _compiles(schema: Schema) -> bool:
    return not verdict_on(json_lark(schema)).problem
