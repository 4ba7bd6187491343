"""What a request requires of its answer's form, as right-hand sides of rules in llguidance's Lark syntax."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from llguidance import LLMatcher

from inferq_shared.errors import InferqError
from inferq_shared.limits import MAX_GRAMMAR_CHARS, MAX_REFERENCE_DEPTH, MAX_REGEX_CHARS, MAX_SCHEMA_CHARS
from inferq_shared.protocol.text.messages import Function
from inferq_shared.protocol.text.requests import ChatRequest, Schema, TextRequest

Spacing = Literal["spaced", "compact", "indented"]
# Fixed or bounded white space: a model cannot stall on it, and more of the answer is forced.
_JSON_STYLES: dict[Spacing, Schema] = {
    "spaced": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
    "compact": {"whitespace_flexible": False, "item_separator": ",", "key_separator": ":"},
    "indented": {"whitespace_pattern": r"\n {0,40}", "item_separator": ",", "key_separator": ": "},
}
_SHOWN_CHARS = 400
# With any of these, a schema may allow properties that it does not list.
_OPENING_KEYWORDS = {"additionalProperties", "patternProperties", "minProperties", "$ref", "allOf", "anyOf", "oneOf"}


class Rule(NamedTuple):
    # The request field that it comes from.
    param: str
    lark: str


def content_rule(request: TextRequest) -> Rule | None:
    rules = [_json(*given) for given in _schemas(request).items()] + [_regex(*g) for g in _regexes(request).items()]
    choices = {"structured_outputs.choice": request.structured_outputs.choice, "guided_choice": request.guided_choice}
    rules += [Rule(param, " | ".join(map(literal, given))) for param, given in choices.items() if given]
    if len(rules) > 1:
        raise InferqError(f"Give only one of {rules[0].param} and {rules[1].param}.", param=rules[1].param)
    return rules[0] if rules else None


def content_schema(request: TextRequest) -> Schema | None:
    return next(iter(_schemas(request).values()), None)


def content_regex(request: TextRequest) -> str | None:
    return next(iter(_regexes(request).values()), None)


def argument_schemas(request: TextRequest) -> dict[str, Schema]:
    """What each callable function's arguments are held to. None at all if calls are left to the model."""
    if not isinstance(request, ChatRequest):
        return {}
    functions = request.callable_functions
    if not (request.must_call or content_rule(request) or any(function.strict for function in functions)):
        return {}
    return {function.name: _arguments(function, request.must_call) for function in functions}


def require_compilable(request: TextRequest) -> None:
    total_chars = 0
    arguments = [_json(f"tools.{name}.parameters", schema) for name, schema in argument_schemas(request).items()]
    for rule in filter(None, [content_rule(request), *arguments]):
        total_chars += len(rule.lark)
        _require_within(rule.param, "the length of all constraints", total_chars, MAX_GRAMMAR_CHARS)
        if problem := _problem(rule.lark):
            raise InferqError(f"{rule.param} cannot be compiled: {problem}", "invalid_schema", rule.param)


def literal(text: str) -> str:
    # JSON allows DEL unescaped, and Lark does not.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def json_lark(schema: Schema, spacing: Spacing = "spaced") -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _JSON_STYLES[spacing]}, ensure_ascii=False)}"


def _schemas(request: TextRequest) -> dict[str, Schema]:
    """By the field that holds each."""
    given: dict[str, Schema | None] = {}
    if form := request.response_format:
        schema = form.json_schema.definition if form.json_schema else form.definition
        given["response_format"] = {"type": "object"} if schema is None else schema
    given |= {"structured_outputs.json": request.structured_outputs.definition, "guided_json": request.guided_json}
    return {param: schema for param, schema in given.items() if schema is not None}


def _regexes(request: TextRequest) -> dict[str, str]:
    given = {"structured_outputs.regex": request.structured_outputs.regex, "guided_regex": request.guided_regex}
    return {param: regex for param, regex in given.items() if regex is not None}


def _arguments(function: Function, required: bool) -> Schema:
    schema = {"type": "object", **(function.parameters if required or function.strict else {})}
    listed, needed = schema.get("properties"), schema.get("required", [])
    all_listed = isinstance(listed, dict) and isinstance(needed, list) and set(map(str, needed)) <= set(listed)
    # JSON Schema allows further properties by default, but a function fails on an argument that it lacks.
    if all_listed and not _OPENING_KEYWORDS & schema.keys():
        schema["additionalProperties"] = False
    return schema


def _json(param: str, schema: Schema) -> Rule:
    _require_within(param, "the schema's length", len(json.dumps(schema, ensure_ascii=False)), MAX_SCHEMA_CHARS)
    deepest: dict[tuple[int, str], int] = {}
    for node, depth, base in _objects(schema, 1, schema):
        if isinstance(reference := node.get("$ref"), str):
            deepest[id(base), reference] = max(depth, deepest.get((id(base), reference), 0))
        keyed = node.get("patternProperties")
        for pattern in [node.get("pattern"), *(keyed if isinstance(keyed, dict) else ())]:
            if isinstance(pattern, str):
                _require_within(param, "a pattern's length", len(pattern), MAX_REGEX_CHARS)
    _require_within(param, "the total depth of the references", sum(deepest.values()), MAX_REFERENCE_DEPTH)
    return Rule(param, json_lark(schema))


def _objects(value: Any, depth: int, base: Schema) -> Iterator[tuple[Schema, int, Schema]]:
    """Each object in a schema, with its depth and the object that its references are relative to."""
    if isinstance(value, dict):
        base = value if any(isinstance(value.get(name), str) for name in ("$id", "id")) else base
        yield value, depth, base
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _objects(item, depth + 1, base)


def _regex(param: str, pattern: str) -> Rule:
    """The library escapes it, so that a pattern cannot end its own literal."""
    _require_within(param, "the pattern's length", len(pattern), MAX_REGEX_CHARS)
    grammar: str = json.loads(LLMatcher.grammar_from_regex(pattern))["grammars"][0]["lark_grammar"]
    return Rule(param, grammar.removeprefix("start:").strip())


def _require_within(param: str, what: str, size: int, limit: int) -> None:
    if size > limit:
        raise InferqError(f"{param}: {what} is {size}, and the limit is {limit}.", "invalid_schema", param)


@lru_cache(256)
def _problem(lark: str) -> str:
    failed, messages = LLMatcher.validate_grammar_with_warnings(f"start: {lark}")
    return messages[0][:_SHOWN_CHARS] if failed else ""
