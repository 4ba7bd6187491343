"""Values in JSON, in Python's notation, or with bare keys and a format's own quotes."""

import json
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import regex
from pydantic_core import from_json

from inferq_worker.text.formats.calls import ESCAPING_QUOTES
from inferq_worker.text.formats.notation import either
from inferq_worker.text.formats.schemas import fits
from inferq_worker.text.output.reader import Emit, Match, Reader, Reading, compiled, group, read_part

_HEX = "[0-9a-fA-F]"
# Half of a surrogate pair is not an escape, since no text can hold it.
ESCAPE = (
    rf"\\(?:u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}|u(?:[0-9a-cA-CefEF]{_HEX}|[dD][0-7]){_HEX}{{2}}"
    rf"|x{_HEX}{{2}}|[^ux])"
)
_ESCAPED = dict(zip("nrtbf\\/'\"", "\n\r\t\b\f\\/'\"", strict=True))
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def read_value(reader: Reader, emit: Emit, quotes: Collection[str] = ('"',)) -> Reading[bool]:
    """Emit a value's text as it comes. Returns whether it is whole."""
    # Gemma's quote has JSON's within it.
    within = {quote: [other.partition(quote)[0] for other in quotes if quote in other[1:]] for quote in quotes}
    marks = ["".join(f"(?<!{regex.escape(lead)})" for lead in within[q]) + regex.escape(q) for q in quotes]
    signs, inner_signs = either([*marks, r"[\[{(]", r"(?P<rest>[\]}),])"]), either([*marks, r"[\[{(\]})]"])
    depth = 0
    while found := (yield from reader.until(inner_signs if depth else signs, emit)):
        emit(sign := read_part(found))
        if sign in quotes:
            ends = either([regex.escape(sign), r"\\." if sign in ESCAPING_QUOTES else ""])
            while (found := (yield from reader.until(ends, emit))) and found[0] != sign:
                emit(found[0])
            if not found:
                break
            emit(sign)
        elif sign:
            depth += 1 if sign in "[{(" else -1
        if not depth:
            return True
    emit(reader.rest())
    return False


def unescape(escape: str) -> str:
    """An unknown escape stays as it is, as in Python."""
    if escape[1] == "u":
        return str(json.loads(f'"{escape}"'))
    return chr(int(escape[2:], 16)) if escape[1] == "x" else _ESCAPED.get(escape[1], escape)


def decode(text: str, types: set[str], quote: str = "") -> Any:
    """The value that a text spells. It is the text itself if that is no value, or if only a string fits the types."""
    for candidate in (text, None):
        with suppress(ValueError):
            value = from_json(candidate or _to_json(text, quote), allow_inf_nan=False)
            to_json(value)
            return text if "string" in types and (isinstance(value, str) or not fits(value, types)) else value
    return text


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def _to_json(text: str, quote: str) -> str:
    def convert(found: Match) -> str:
        if group(found, "word"):
            word = found["word"].strip()
            return f"{to_json(word)}:" if found["colon"] else _PYTHON_WORDS.get(word, word)
        if not found["closed"]:
            raise ValueError("a string is not closed")
        escaped = compiled(ESCAPE).sub(lambda escape: unescape(escape[0]), group(found, "escaped"))
        return to_json(group(found, "raw") or escaped)

    mark = regex.escape(quote)
    raw = rf"{mark}(?P<raw>.*?)(?:(?P<closed>{mark})|\Z)" if quote and quote not in ESCAPING_QUOTES else ""
    quoted = (rf"{sign}(?P<escaped>(?:[^{sign}\\]++|\\.)*+)(?P<closed>{sign})?" for sign in ESCAPING_QUOTES)
    word = r"""(?P<word>[^\s"'{}\[\],:][^"'{}\[\],:]*+)(?P<colon>:)?"""
    return compiled(either([raw, *quoted, word])).sub(convert, text)
