"""JSON as it crosses inferq's edges."""

import json
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from inferq_shared.errors import InferqError
from inferq_shared.limits import MAX_JSON_CONTAINERS, MAX_JSON_DEPTH, MAX_JSON_VALUES

# JSON allows these unescaped, but many clients split lines on them.
_LINE_BREAKS = {char.encode(): f"\\u{ord(char):04x}".encode() for char in "\x85\u2028\u2029"}


def parse(data: bytes) -> Any:
    try:
        return json.loads(data.decode("utf-8-sig"), parse_constant=_refuse_constant)
    except UnicodeDecodeError:
        raise InferqError("The text is not UTF-8. Save it as UTF-8.", "invalid_json") from None
    except json.JSONDecodeError as error:
        raise InferqError(f"Invalid JSON at character {error.pos + 1}: {error.msg}.", "invalid_json") from None
    except (ValueError, RecursionError) as error:
        raise InferqError(f"Invalid JSON: {error}.", "invalid_json") from None


def require_parsable(data: bytes) -> None:
    """Refuse a text that would take long to parse. Brackets and commas in strings count too, to keep this quick."""
    if len(data) <= MAX_JSON_CONTAINERS:
        return
    if data.count(b"[") + data.count(b"{") > MAX_JSON_CONTAINERS or data.count(b",") > MAX_JSON_VALUES:
        limits = f"{MAX_JSON_CONTAINERS:,} opening brackets and {MAX_JSON_VALUES:,} commas"
        raise InferqError(f"The JSON has too many parts: the limits are {limits}.", "too_large")


def require_storable(value: Any) -> None:
    """Refuse what `parse` lets through but could not be written out again."""
    level = [value]
    for _ in range(MAX_JSON_DEPTH):
        groups = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        if not (level := [item for group in groups for item in group if isinstance(item, (dict, list))]):
            break
    else:
        raise InferqError(f"The JSON is nested too deeply: the limit is {MAX_JSON_DEPTH} levels.")
    try:
        to_json(value)
    except PydanticSerializationError:
        raise InferqError("The text contains a lone surrogate: half of a character, such as \\ud83d.") from None


def dump(value: Any) -> bytes:
    """One line of UTF-8, whatever a reader takes for a line break."""
    data = to_json(value, inf_nan_mode="null")
    for char, escape in _LINE_BREAKS.items():
        data = data.replace(char, escape)
    return data


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON number")
