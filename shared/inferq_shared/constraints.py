"""What a request requires of its answer's form, as right-hand sides of rules in llguidance's Lark syntax."""

import json
from functools import lru_cache
from typing import NamedTuple

from llguidance import LLMatcher

from inferq_shared.errors import InferqError
from inferq_shared.messages import Function
from inferq_shared.requests import ChatRequest, Schema, TextRequest

# Fixed white space: a model cannot stall on it, and more of the answer is forced.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_SHOWN_CHARS = 400


class Rule(NamedTuple):
    # The request field that it comes from.
    param: str
    lark: str


def content_rule(request: TextRequest) -> Rule | None:
    outputs, form = request.structured_outputs, request.response_format
    rules = []
    if form:
        schema = form.json_schema.definition if form.json_schema else form.definition
        rules.append(Rule("response_format", _json({"type": "object"} if schema is None else schema)))
    for param, schema in [("structured_outputs.json", outputs.definition), ("guided_json", request.guided_json)]:
        if schema is not None:
            rules.append(Rule(param, _json(schema)))
    for param, regex in [("structured_outputs.regex", outputs.regex), ("guided_regex", request.guided_regex)]:
        if regex is not None:
            rules.append(Rule(param, _regex(regex)))
    for param, choices in [("structured_outputs.choice", outputs.choice), ("guided_choice", request.guided_choice)]:
        if choices:
            rules.append(Rule(param, " | ".join(map(literal, choices))))
    if len(rules) > 1:
        raise InferqError(f"Give only one of {rules[0].param} and {rules[1].param}.", param=rules[1].param)
    return rules[0] if rules else None


def argument_rules(request: TextRequest) -> dict[str, Rule]:
    """A rule for each callable function's arguments. None at all if calls are left to the model."""
    if not isinstance(request, ChatRequest):
        return {}
    functions = request.callable_functions
    if not (request.must_call or content_rule(request) or any(function.strict for function in functions)):
        return {}
    return {function.name: _arguments(function, request.must_call) for function in functions}


def require_compilable(request: TextRequest) -> None:
    for rule in filter(None, [content_rule(request), *argument_rules(request).values()]):
        if problem := _problem(rule.lark):
            raise InferqError(f"{rule.param} cannot be compiled: {problem}", "invalid_schema", rule.param)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _arguments(function: Function, required: bool) -> Rule:
    schema = function.parameters if required or function.strict else {}
    return Rule(f"tools.{function.name}.parameters", _json({"type": "object", **schema}))


def _json(schema: Schema) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _JSON_STYLE})}"


def _regex(pattern: str) -> str:
    """The library escapes it, so that a pattern cannot end its own literal."""
    grammar: str = json.loads(LLMatcher.grammar_from_regex(pattern))["grammars"][0]["lark_grammar"]
    return grammar.removeprefix("start:").strip()


@lru_cache(256)
def _problem(lark: str) -> str:
    failed, messages = LLMatcher.validate_grammar_with_warnings(f"start: {lark}")
    return messages[0][:_SHOWN_CHARS] if failed else ""
