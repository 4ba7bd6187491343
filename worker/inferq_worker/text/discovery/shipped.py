"""Reads the markers in a tokenizer's response template, which is transformers' description of an answer."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import regex

from inferq_worker.text.formats.answer import AnswerFormat, Section

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
# A streamed marker cannot wait for the text's end. Any section ends there anyway.
_END_OF_TEXT = re.compile(r"(?<!\\)\$|\\Z")
_SPACES = re.compile(r"\\s[*?]|\\n[*?]")


def with_response_template(form: AnswerFormat, template: Mapping[str, Any], written_call: str) -> AnswerFormat:
    """Adds what the chat template did not show. `written_call` is a call as the chat template writes it."""
    fields = template.get("fields", {})
    for field in (fields[name] for name in _REASONING_FIELDS if name in fields):
        section = _section(field)
        if not section.marked:
            # Every answer begins with it.
            section = _section({**_markers(template, "start_anchor", "open"), **field})
        form = replace(form, reasoning=_merged(form.reasoning, section))
    if (content := _section(fields.get("content", {}))).marked:
        form = replace(form, content=_merged(form.content, content))
    calls = _section(fields.get("tool_calls", {}))
    if calls.marked and not (form.calls and regex.search(calls.opens, written_call, regex.DOTALL)):
        form = replace(form, shipped_calls=calls)
    return form


def _markers(field: Mapping[str, Any], name: str, renamed: str) -> dict[str, Any]:
    return {renamed + ending: field[name + ending] for ending in ("", "_pattern") if name + ending in field}


def _section(field: Mapping[str, Any]) -> Section:
    (opener, openers), (closer, closers) = _spellings(field, "open"), _spellings(field, "close")
    return Section(opener, closer, openers, closers)


def _spellings(field: Mapping[str, Any], name: str) -> tuple[str, tuple[str, ...]]:
    """One spelling that a grammar can write, if there is one, and patterns for them all."""
    if given := field.get(name):
        literals = [given] if isinstance(given, str) else given
        return literals[0], tuple(map(regex.escape, literals))
    if not (pattern := field.get(f"{name}_pattern")):
        return "", ()
    pattern = _END_OF_TEXT.sub("(?!)", pattern.removeprefix("^").removeprefix(r"\s*"))
    literal = re.sub(r"\\(\W)", r"\1", _SPACES.sub("", pattern).replace(r"\n", "\n"))
    return literal if regex.fullmatch(pattern, literal, regex.DOTALL) else "", (f"(?:{pattern})",)


def _merged(found: Section | None, shipped: Section) -> Section:
    """Where both know a marker, the chat template's spelling stays the one that grammars write."""
    if not found or not found.marked:
        return shipped
    if not regex.search(shipped.opens, found.opener, regex.DOTALL):
        found, shipped = shipped, found
    # A closer that is a part of the other would end the section too early.
    is_part = bool(found.closer and regex.search(shipped.closes, found.closer, regex.DOTALL))
    closers = found.other_closers + (() if is_part else (shipped.closes,))
    return replace(found, other_openers=(*found.other_openers, shipped.opens), other_closers=closers)
