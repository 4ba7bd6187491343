"""From a request's JSON Schema to the one that llguidance enforces. The finished answer is checked for the rest."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from inferq_shared.errors import InferqError
from inferq_shared.limits import MAX_REFERENCE_DEPTH, MAX_REGEX_CHARS, MAX_SCHEMA_CHARS
from inferq_shared.protocol.text.lark import json_lark, verdict_on
from inferq_shared.protocol.text.requests import Schema
from inferq_shared.protocol.text.rewriting import Rewriter, subschemas

# llguidance lacks these, and says so only of those that belong to the schema's own draft.
_UNENFORCED = {
    *("contains", "dependencies", "dependentRequired", "dependentSchemas", "if", "not", "propertyNames"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef"),
}


class Enforced(NamedTuple):
    schema: Schema
    # Every answer that the grammar allows fits the request's own schema.
    exact: bool


def enforced(param: str, schema: Schema) -> Enforced:
    """Raises InferqError if the schema is past a limit. The result is shared, and must not be changed."""
    text = json.dumps(schema, ensure_ascii=False)
    require_within(param, "the schema's length", len(text), MAX_SCHEMA_CHARS)
    return _enforced(param, text)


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
        allows_more = Rewriter(root, text).rewrite()
        # Its references may now lie deeper.
        _require_within_limits(param, root)
    allows_more |= any(_UNENFORCED & node.keys() for node in subschemas(root))
    # A grammar does not know which years have a 29 February.
    allows_more |= any(node.get("format") in ("date", "date-time") for node in subschemas(root))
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
    keys = {key for node, _, _ in _objects(root, 1, root) for key in node}
    if {"unevaluatedProperties", "patternProperties"} <= keys:
        message = f"{param}: unevaluatedProperties cannot be combined with patternProperties."
        raise InferqError(message, "invalid_schema", param)
