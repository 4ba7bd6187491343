"""A schema's string as a lexeme, for formats that write it without JSON's quotes and escapes."""

import re

from llguidance import regex_to_lark

from inferq_shared.protocol.text.requests import Schema
from inferq_worker.text.rules.lark import ANY_TEXT, Inexpressible

_DAY = "(0[1-9]|1[0-9]|2[0-8])"
_LEAP_YEAR = "([1-9][0-9](0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)"
_DATE = f"([1-9][0-9]{{3}}-((0[1-9]|1[0-2])-{_DAY}|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|{_LEAP_YEAR}-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_LABEL = "[A-Za-z0-9]+(-+[A-Za-z0-9]+)*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "email": rf"[A-Za-z0-9_+'-]+(\.[A-Za-z0-9_+'-]+)*@{_LABEL}(\.{_LABEL})+",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
CONSTRAINTS = frozenset({"pattern", "format", "minLength", "maxLength"})


def string_lexeme(schema: Schema) -> str:
    parts = [ANY_TEXT]
    if "minLength" in schema or "maxLength" in schema:
        parts = [f"/(?s:.{{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}})/"]
    if "format" in schema:
        if schema["format"] not in _FORMATS:
            raise Inexpressible
        parts.append(f"/{_FORMATS[schema['format']]}/")
    if pattern := schema.get("pattern"):
        # A schema's pattern may match anywhere in the text.
        inner = re.sub(r"^\^|(?<!\\)\$$", "", pattern)
        before, after = ("" if anchored else ANY_TEXT for anchored in (pattern[0] == "^", not pattern.endswith(inner)))
        parts.append(f"({before} /{regex_to_lark(inner, 'dw')}/ {after})")
    return " & ".join(parts)
