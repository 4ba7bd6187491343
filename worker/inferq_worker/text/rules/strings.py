"""A schema's string as a lexeme, for formats that write it without JSON's quotes and escapes."""

import re

from llguidance import regex_to_lark

from inferq_shared.protocol.text.patterns import FORMAT_PATTERNS
from inferq_shared.protocol.text.requests import Schema
from inferq_worker.text.rules.lark import ANY_TEXT, Inexpressible

CONSTRAINTS = frozenset({"pattern", "format", "minLength", "maxLength"})


def string_lexeme(schema: Schema) -> str:
    parts = [ANY_TEXT]
    if "minLength" in schema or "maxLength" in schema:
        parts = [f"/(?s:.{{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}})/"]
    if "format" in schema:
        if schema["format"] not in FORMAT_PATTERNS:
            raise Inexpressible
        parts.append(f"/{FORMAT_PATTERNS[schema['format']]}/")
    if pattern := schema.get("pattern"):
        # A schema's pattern may match anywhere in the text.
        inner = re.sub(r"^\^|(?<!\\)\$$", "", pattern)
        before, after = ("" if anchored else ANY_TEXT for anchored in (pattern[0] == "^", not pattern.endswith(inner)))
        parts.append(f"({before} /{regex_to_lark(inner, 'dw')}/ {after})")
    return " & ".join(parts)
