"""The jsonschema package, held to a deadline, offline, and reading a schema as llguidance does.

llguidance takes the keywords of all drafts together, whatever `$schema` says, as real schemas need.
"""

import json
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from datetime import date
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any

import attrs
from jsonschema import Draft4Validator, Draft7Validator, Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from llguidance import LLMatcher, LLTokenizer
from referencing import Registry
from referencing.exceptions import Unresolvable

from inferq_shared.errors import InferqError, describe
from inferq_shared.limits import MAX_CHECK_S
from inferq_shared.protocol.text.lark import literal
from inferq_shared.protocol.text.patterns import backtracking, is_known_format, is_regular, string_lark
from inferq_shared.protocol.text.requests import Schema

Errors = Iterator[ValidationError]
Keyword = Callable[[Any, Any, Any, Schema], Errors]

_SHOWN_CHARS = 300
# How long a check keeps the GIL. The engine's thread needs it again after each operator, hundreds of times a step.
_TURN_S = 0.0002
_STOCK: dict[str, Keyword] = {**Draft7Validator.VALIDATORS, **Draft202012Validator.VALIDATORS}


class _Clock:
    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._turn_ends = time.perf_counter() + _TURN_S

    def left_s(self) -> float:
        if (left_s := self._deadline - time.thread_time()) <= 0:
            raise TimeoutError
        return left_s

    def tick(self) -> None:
        if time.perf_counter() > self._turn_ends:
            self.left_s()
            time.sleep(0)
            self._turn_ends = time.perf_counter() + _TURN_S


_clock: ContextVar[_Clock] = ContextVar("clock")


def first_problem(value: Any, schema: Schema, deadline: float) -> str | None:
    """`deadline` is by `time.thread_time`. Raises InferqError if there is no verdict by then, or can be none."""
    _clock.set(_Clock(deadline))
    try:
        error = next(_validator(json.dumps(schema)).iter_errors(value), None)
    except TimeoutError:
        reason = f"it takes longer than {MAX_CHECK_S} s"
    except Unresolvable as unresolved:
        reason = f"{unresolved.ref!r} is not within it, and nothing is fetched"
    except RecursionError:
        reason = "it refers to itself without end, or the answer is nested too deeply"
    except Exception as failure:
        # llguidance has not looked into the keywords that it lacks, so they may hold anything.
        reason = f"it is malformed ({describe(failure)[:_SHOWN_CHARS]})"
    else:
        return error and _described(best_match([error]))
    raise InferqError(f"The answer cannot be checked against the schema: {reason}.", "invalid_schema")


def _described(error: Any) -> str:
    """A message begins with the value, and ends with what is wrong with it."""
    text, half = error.message, _SHOWN_CHARS // 2
    if error.validator == "oneOf" and not error.context:
        text = f"{error.instance!r} fits more than one branch of oneOf"
    shown = text if len(text) <= _SHOWN_CHARS else f"{text[:half]} … {text[-half:]}"
    return f"at {error.json_path[:_SHOWN_CHARS]}: {shown}"


@lru_cache(64)
def _validator(text: str) -> Any:
    schema = json.loads(text)
    named = isinstance(schema.get("$schema"), str)
    draft = validators.validator_for(schema, Draft202012Validator) if named else Draft202012Validator
    # An empty registry has no way to fetch.
    return _validator_type(draft)(schema, registry=Registry())


@cache
def _validator_type(draft: Any) -> Any:
    """The draft says only how subschemas are named."""
    types = Draft202012Validator.TYPE_CHECKER

    def is_boolean(_: Any, value: Any) -> bool:
        # The search for unevaluated members runs no keyword, but asks this of each subschema.
        _clock.get().tick()
        return isinstance(value, bool)

    keywords = {name: _timed(keyword) for name, keyword in (_STOCK | _OWN).items()}
    created = validators.create(
        draft.META_SCHEMA, keywords, type_checker=types.redefine("boolean", is_boolean), id_of=draft.ID_OF
    )
    # At a `$schema`, the stock method would change to that draft's own keywords, which have no deadline.
    created.evolve = lambda validator, **changes: attrs.evolve(validator, **changes)
    return created


def _timed(keyword: Keyword) -> Keyword:
    def timed(validator: Any, rule: Any, value: Any, schema: Schema) -> Errors:
        _clock.get().tick()
        return keyword(validator, rule, value, schema)

    return timed


def _matches(pattern: str, text: str) -> bool:
    if is_regular(pattern):
        return _allowed("pattern", pattern, text)
    if not (compiled := backtracking(pattern)):
        raise ValueError(f"{pattern!r} is not a valid pattern")
    return bool(compiled.search(text, concurrent=True, timeout=_clock.get().left_s()))


def _allowed(keyword: str, rule: str, text: str) -> bool:
    """llguidance matches in linear time, and means by a pattern or a format just what the grammar did."""
    _clock.get().tick()
    matcher = _matcher(keyword, rule).deep_copy()
    tokens = list(literal(text).encode(errors="replace"))
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


@lru_cache(256)
def _matcher(keyword: str, rule: str) -> LLMatcher:
    return LLMatcher(LLTokenizer("byte"), f"start: {string_lark(keyword, rule)}", log_level=0)


def _pattern(validator: Any, pattern: str, value: Any, schema: Schema) -> Errors:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _format(validator: Any, name: Any, value: Any, schema: Schema) -> Errors:
    if isinstance(value, str) and is_known_format(name):
        dated = name in ("date", "date-time")
        if not _allowed("format", name, value) or (dated and not _is_in_calendar(value[: len("2000-01-01")])):
            yield ValidationError(f"{value!r} is not a valid {name}")


def _is_in_calendar(day: str) -> bool:
    try:
        date.fromisoformat(day)
    except ValueError:
        return False
    return True


def _pattern_properties(validator: Any, patterns: Schema, value: Any, schema: Schema) -> Errors:
    for key in value if isinstance(value, dict) else ():
        for pattern, subschema in patterns.items():
            if _matches(pattern, key):
                yield from validator.descend(value[key], subschema, path=key, schema_path=pattern)


def _additional_properties(validator: Any, rule: Any, value: Any, schema: Schema) -> Errors:
    if isinstance(value, dict):
        patterns = schema.get("patternProperties", {})
        unmatched = {key: item for key, item in value.items() if not any(_matches(p, key) for p in patterns)}
        yield from _STOCK["additionalProperties"](
            validator, rule, unmatched, {"properties": schema.get("properties", {})}
        )


def _unique_items(validator: Any, unique: Any, value: Any, schema: Schema) -> Errors:
    """The stock keyword compares each object with every other."""
    if unique and isinstance(value, list) and len(set(map(_hashable, value))) < len(value):
        yield ValidationError(f"{value!r} has repeated items")


def _hashable(value: Any) -> Any:
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    # In JSON, 1 equals 1.0 but not true.
    return ("list", *map(_hashable, value)) if isinstance(value, list) else (isinstance(value, bool), value)


def _multiple_of(validator: Any, divisor: Any, value: Any, schema: Schema) -> Errors:
    """In decimal, where 0.3 is a multiple of 0.1."""
    if validator.is_type(value, "number") and (
        abs(value) == float("inf") or Fraction(str(value)) % Fraction(str(divisor))
    ):
        yield ValidationError(f"{value!r} is not a multiple of {divisor}")


def _type(validator: Any, types: Any, value: Any, schema: Schema) -> Errors:
    """With OpenAPI's `nullable`."""
    if value is not None or schema.get("nullable") is not True:
        yield from _STOCK["type"](validator, types, value, schema)


def _items(validator: Any, items: Any, value: Any, schema: Schema) -> Errors:
    keyword = Draft7Validator.VALIDATORS["items"] if isinstance(items, list) else _STOCK["items"]
    yield from keyword(validator, items, value, schema)


def _additional_items(validator: Any, rule: Any, value: Any, schema: Schema) -> Errors:
    if isinstance(schema.get("items"), list):
        yield from _STOCK["additionalItems"](validator, rule, value, schema)


def _bounds(inclusive: str, exclusive: str) -> dict[str, Keyword]:
    """Draft 4 has a boolean beside the bound, where later drafts have a bound of its own."""

    def bound(validator: Any, limit: Any, value: Any, schema: Schema) -> Errors:
        flagged = {exclusive: schema.get(exclusive) is True}
        yield from Draft4Validator.VALIDATORS[inclusive](validator, limit, value, flagged)

    def exclusive_bound(validator: Any, limit: Any, value: Any, schema: Schema) -> Errors:
        if not isinstance(limit, bool):
            yield from _STOCK[exclusive](validator, limit, value, schema)

    return {inclusive: bound, exclusive: exclusive_bound}


_OWN: dict[str, Keyword] = {
    "additionalItems": _additional_items,
    "additionalProperties": _additional_properties,
    "format": _format,
    "items": _items,
    "multipleOf": _multiple_of,
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "type": _type,
    "uniqueItems": _unique_items,
    **_bounds("minimum", "exclusiveMinimum"),
    **_bounds("maximum", "exclusiveMaximum"),
}
