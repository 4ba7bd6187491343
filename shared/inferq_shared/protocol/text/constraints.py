"""What a request requires of its answer's form."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from inferq_shared.errors import InferqError
from inferq_shared.limits import MAX_GRAMMAR_CHARS, MAX_REGEX_CHARS
from inferq_shared.protocol.text.lark import json_lark, literal, regex_lark, verdict_on
from inferq_shared.protocol.text.messages import AllowedToolChoice, Function
from inferq_shared.protocol.text.requests import ChatRequest, CompletionRequest, Schema, TextRequest
from inferq_shared.protocol.text.rewriting import closed, referenced
from inferq_shared.protocol.text.schemas import Enforced, enforced, require_within


class Rule(NamedTuple):
    # The request field that it comes from.
    param: str
    lark: str


def content_rule(request: TextRequest) -> Rule | None:
    rules = [Rule(param, json_lark(enforced(param, given).schema)) for param, given in _schemas(request).items()]
    rules += [_regex(*given) for given in _regexes(request).items()]
    choices = {"structured_outputs.choice": request.structured_outputs.choice, "guided_choice": request.guided_choice}
    rules += [Rule(param, " | ".join(map(literal, given))) for param, given in choices.items() if given]
    for other in rules[1:]:
        if other.lark != rules[0].lark:
            raise InferqError(f"Give only one of {rules[0].param} and {other.param}.", param=other.param)
    return rules[0] if rules else None


def content_schema(request: TextRequest) -> Schema | None:
    """As the request gives it."""
    return next(iter(_schemas(request).values()), None)


def enforced_content(request: TextRequest) -> Enforced | None:
    return next((enforced(*given) for given in _schemas(request).items()), None)


def content_regex(request: TextRequest) -> str | None:
    return next(iter(_regexes(request).values()), None)


def promised_arguments(request: TextRequest) -> dict[str, Schema]:
    """The request's own schema for each function whose calls must fit it."""
    if not isinstance(request, ChatRequest):
        return {}
    functions = (function for function in request.callable_functions if request.must_call or function.strict)
    return {function.name: _as_object(function.parameters) for function in functions}


def argument_schemas(request: TextRequest) -> dict[str, Schema]:
    """What a grammar holds each callable function's arguments to. None at all if calls are left to the model."""
    return {function.name: arguments.schema for function, arguments in _enforced_arguments(request)}


def is_exact(request: TextRequest) -> bool:
    """Whether the grammar enforces all of the request's schemas."""
    content = enforced_content(request)
    return (not content or content.exact) and all(arguments.exact for _, arguments in _enforced_arguments(request))


def require_compilable(request: TextRequest) -> None:
    total_chars, content = 0, content_rule(request)
    if content and isinstance(request, CompletionRequest) and request.echo:
        raise InferqError(f"echo cannot be combined with {content.param}.", param="echo")
    arguments = (Rule(_param(function), json_lark(held.schema)) for function, held in _enforced_arguments(request))
    for rule in chain([content] if content else [], arguments):
        total_chars += len(rule.lark)
        require_within(rule.param, "the length of all constraints", total_chars, MAX_GRAMMAR_CHARS)
        if problem := verdict_on(rule.lark).problem:
            raise InferqError(f"{rule.param} cannot be compiled: {problem}", "invalid_schema", rule.param)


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


def _regex(param: str, pattern: str) -> Rule:
    require_within(param, "the pattern's length", len(pattern), MAX_REGEX_CHARS)
    return Rule(param, regex_lark(pattern))


def _enforced_arguments(request: TextRequest) -> Iterator[tuple[Function, Enforced]]:
    if not isinstance(request, ChatRequest) or not (functions := request.callable_functions):
        return
    promised = promised_arguments(request)
    if promised or content_rule(request) or isinstance(request.tool_choice, AllowedToolChoice):
        for function in functions:
            # A function fails on an argument that it lacks.
            schema = closed(promised[function.name]) if function.name in promised else {"type": "object"}
            yield function, enforced(_param(function), schema)


def _as_object(parameters: Schema) -> Schema:
    """pydantic gives a recursive model as a reference, beside which llguidance takes no keyword."""
    target = referenced(parameters.get("$ref"), parameters)
    return (
        parameters if isinstance(target, dict) and target.get("type") == "object" else {"type": "object", **parameters}
    )


def _param(function: Function) -> str:
    return f"tools.{function.name}.parameters"
