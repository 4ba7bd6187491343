"""Finds a template's format for tool calls, by comparing turns with one call and two, and with each type of value."""

import re
from collections.abc import Callable
from dataclasses import replace

import regex

from inferq_shared.protocol.text.lark import Spacing
from inferq_worker.text.discovery.probes import FUNCTIONS, IDS, NUMBERS, OTHERS, TEXTS
from inferq_worker.text.formats.calls import CallFormat, Pairs, Style
from inferq_worker.text.formats.notation import (
    ID,
    INDEX,
    KEY,
    NAME,
    TAG,
    TYPE,
    common_prefix,
    common_suffix,
    to_pattern,
)
from inferq_worker.text.formats.schemas import type_of

# Gives a turn with a call for each of its arguments.
Writer = Callable[..., str]
_JSON = re.compile(r"\{\s*" + r",\s*".join(rf'"{KEY}":\s*"{value}"' for value in TEXTS.values()) + r"\s*\}")


def find_call_format(write: Writer, several: bool, named_ids: bool) -> CallFormat | None:
    def written(*arguments: object) -> str:
        return _with_placeholders(write(*arguments), named_ids)

    pairs: Pairs | None = None
    spacing: Spacing = "spaced"
    if found := _JSON.search(written(TEXTS)):
        arguments = found[0]
        spacing = "indented" if "\n" in arguments else "spaced" if " " in arguments else "compact"
    elif split := _split_pairs(written(TEXTS), TEXTS):
        pairs, arguments = _typed(split[0], written), split[1]
    else:
        return None
    pieces = written(*[TEXTS] * (1 + several)).split(arguments)
    if len(pieces) == 2:
        form = CallFormat("", pieces[0], pieces[1], None, "", pairs, spacing)
    elif len(pieces) == 3:
        first, middle, last = pieces
        head = common_suffix(first, middle)
        tail = common_prefix(middle.removesuffix(head), last)
        between = middle.removesuffix(head).removeprefix(tail)
        form = CallFormat(first.removesuffix(head), head, tail, between, last.removeprefix(tail), pairs, spacing)
    else:
        return None
    empty_tail = written({}).removeprefix(form.opener + form.head).removesuffix(form.closer)
    if pairs and empty_tail != form.tail and empty_tail.split() == form.tail.split():
        form = replace(form, empty_tail=empty_tail)
    others = written(OTHERS)
    form = replace(form, sorted_keys=0 <= others.find("key_e") < others.find("key_h"))
    return form if NAME in form.head + form.tail else None


def _with_placeholders(text: str, named_ids: bool) -> str:
    # A template that writes no name relies on Kimi's kind of id.
    call_id = f"functions.{NAME}:{INDEX}" if named_ids else ID
    for probes, placeholder in [(FUNCTIONS, NAME), (IDS, call_id), ([*TEXTS, *NUMBERS], KEY)]:
        text = re.sub("|".join(probes), placeholder, text)
    return re.sub(r'(?<=[:"= #])[0-2]\b(?!\.)', INDEX, text)


def _split_pairs(text: str, values: dict[str, str] | dict[str, int]) -> tuple[Pairs, str] | None:
    """What surrounds each of two values, and the text of both arguments."""
    one, two = map(str, values.values())
    first, _, rest = text.partition(one)
    middle, _, last = rest.partition(two)
    before = common_suffix(first, middle)
    after = common_prefix(middle.removesuffix(before), last)
    separator = middle.removesuffix(before).removeprefix(after)
    return (Pairs(before, after, separator), before + one + middle + two + after) if KEY in before else None


def _typed(strings: Pairs, written: Writer) -> Pairs:
    """From the markers around a string, to those of any value."""
    pairs = strings
    numbers, _ = _split_pairs(written(NUMBERS), NUMBERS) or (strings, "")
    quote = strings.before.removeprefix(numbers.before)
    others = written(OTHERS)
    if quote and strings.after == quote + numbers.after:
        pairs = replace(numbers, quote=quote)
    elif strings.before != numbers.before:
        pairs = _with_type_words(strings, numbers, others)
    values = {found["key"]: others[found.end() :].lstrip() for found in regex.finditer(_probe_key(pairs), others)}
    item = regex.match(to_pattern(pairs.before), values.get("key_h", "")) if pairs.after else None
    wrapped = written({"key_a": "\n<&".join(TEXTS.values())}).partition(strings.before)[2].partition(strings.after)[0]
    opener, _, rest = wrapped.partition(TEXTS["key_a"])
    return replace(
        pairs,
        wrapper=(opener, rest.partition(TEXTS["key_b"])[2]),
        objects="tags" if item else _object_style(values.get("key_g", "")),
        lists="tags" if item else _list_style(values.get("key_h", ""), pairs),
        item=item["key"] if item else "",
    )


def _probe_key(pairs: Pairs) -> str:
    return to_pattern(pairs.before, {KEY: r"(?P<key>key_\w)"})


def _with_type_words(strings: Pairs, numbers: Pairs, others: str) -> Pairs:
    words = [re.split(r"(\w+)", pairs.before) for pairs in (strings, numbers)]
    differing = [(one, other) for one, other in zip(*words, strict=False) if one != other]
    if len(differing) != 1:
        return strings
    before = "".join(one if one == other else TYPE for one, other in zip(*words, strict=False))
    pairs = replace(strings, before=before)
    found = regex.finditer(_probe_key(pairs), others)
    type_words = {type_of(OTHERS[match["key"]]): match["type"] for match in found if match["key"] in OTHERS}
    return replace(pairs, type_words=type_words | dict(zip(("string", "integer"), differing[0], strict=True)))


def _object_style(text: str) -> Style:
    return "python" if text.startswith("{'") else "bare" if text.startswith("{key_i") else "json"


def _list_style(text: str, pairs: Pairs) -> Style:
    return "python" if text.startswith("[True") else "bare" if TAG.search(pairs.quote) else "json"
