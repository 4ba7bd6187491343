"""Right-hand sides of rules in llguidance's Lark syntax, and what llguidance makes of them."""

import json
import re
from functools import lru_cache
from typing import Literal, NamedTuple

from llguidance import LLMatcher

from inferq_shared.protocol.text.requests import Schema

Spacing = Literal["spaced", "compact", "indented"]
# Fixed or bounded white space: a model cannot stall on it, and more of the answer is forced.
_JSON_STYLES: dict[Spacing, Schema] = {
    "spaced": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
    "compact": {"whitespace_flexible": False, "item_separator": ",", "key_separator": ":"},
    "indented": {"whitespace_pattern": r"\n {0,40}", "item_separator": ",", "key_separator": ": "},
}
_SHOWN_CHARS = 400
# In a message of llguidance's: the place in the grammar, its quoted lines, and the carets under them.
_INSIDES = re.compile(
    r"\Aat \d+\(\d+\): (failed to compile JSON schema: )?|\n +\d+ \| (?s:.*)|^ +\^+$|^error(?=:)| \(in regex\)",
    re.MULTILINE,
)


class Verdict(NamedTuple):
    # Why the rule cannot be compiled, in the terms of the request. Empty if it can.
    problem: str
    # It compiles, and no keyword of a schema was passed over.
    exact: bool


def literal(text: str) -> str:
    # JSON allows DEL unescaped, and Lark does not.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def json_lark(schema: Schema, spacing: Spacing = "spaced") -> str:
    """Lenient: llguidance passes over the keywords that it lacks, and takes `oneOf` for `anyOf`."""
    options = {**_JSON_STYLES[spacing], "lenient": True}
    return f"%json {json.dumps({**schema, 'x-guidance': options}, ensure_ascii=False)}"


def regex_lark(pattern: str) -> str:
    """The library escapes it, so that a pattern cannot end its own literal."""
    grammar: str = json.loads(LLMatcher.grammar_from_regex(pattern))["grammars"][0]["lark_grammar"]
    return grammar.removeprefix("start:").strip()


@lru_cache(256)
def verdict_on(lark: str) -> Verdict:
    failed, messages = LLMatcher.validate_grammar_with_warnings(f"start: {lark}")
    if not failed:
        return Verdict("", exact=not messages)
    problem = " ".join(_INSIDES.sub("", messages[0]).split()).replace(" : ", ": ")
    return Verdict(problem[:_SHOWN_CHARS] or "it is not valid", exact=False)
