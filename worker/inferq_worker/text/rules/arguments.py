"""A tool's schema as rules for arguments that are written one by one."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from inferq_shared.protocol.text.lark import json_lark, literal
from inferq_shared.protocol.text.requests import Schema
from inferq_worker.text.formats.calls import ESCAPING_QUOTES, Pairs, Style
from inferq_worker.text.formats.notation import KEY, KEY_PATTERN, TYPE
from inferq_worker.text.formats.schemas import branches
from inferq_worker.text.rules.lark import Inexpressible, Lark, choice
from inferq_worker.text.rules.strings import CONSTRAINTS, string_lexeme

# Only llguidance's own JSON can hold a value to these.
_JSON_ONLY = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties", "maxProperties", "prefixItems"}
_DEFINITIONS = ("$defs", "definitions")
_FREE_KEY = "/[A-Za-z_][A-Za-z0-9_]{0,63}/"
_WORDS = {True: '("true" | "True")', False: '("false" | "False")', None: '("null" | "None")'}

# The rule for a member, from its key and its schema. For a key that the schema does not list, it is given a lexeme.
Member = Callable[[str, Any, dict[str, str]], str]


class ArgumentRules:
    def __init__(self, lark: Lark, pairs: Pairs, root: Schema) -> None:
        self._lark = lark
        self._pairs = pairs
        self._root = root

    def arguments(self) -> tuple[list[str], bool]:
        """The rules for one or more of them, and whether there may be none."""
        objects = [branch for branch in branches(self._root, self._root) if branch["type"] == "object"]
        members = [self._members(branch, self._pair, self._pairs.separator) for branch in objects]
        return [rule for rule, _ in members if rule], any(may_be_empty for _, may_be_empty in members)

    def _members(self, schema: Schema, member: Member, separator: str) -> tuple[str, bool]:
        """The rule for one or more of an object's members, if it can have any, and whether it may have none."""
        if _JSON_ONLY & schema.keys() or "enum" in schema:
            raise Inexpressible
        lark, required = self._lark, schema.get("required", [])
        others = schema.get("additionalProperties", "properties" not in schema)
        listed = schema.get("properties", {})
        listed = {k: v for k, v in listed.items() if v is not False} | {
            k: others or {} for k in required if k not in listed
        }
        first = later = ""
        if others is not False:
            key = lark.lexeme(f"{_FREE_KEY} & ~{choice(map(literal, ['', *listed]))}")
            first = lark.named(member(KEY, others, {KEY: key}))
            later = lark.named(f"({lark.text(separator)} {first})*")
            first = f"{first} {later}"
        # From the last: `first` begins with one of the members so far, and `later` follows an earlier one.
        for key in reversed(listed):
            if not re.fullmatch(KEY_PATTERN, key) or re.search(r"[:=⟨]|\s$", key):
                raise Inexpressible
            own = lark.named(member(key, listed[key], {}))
            first = lark.named(f"{own} {later}" + (f" | {first}" if first and key not in required else ""))
            later = lark.named(f"({lark.text(separator)} {own}){'' if key in required else '?'} {later}")
        return first, not required

    def _pair(self, key: str, schema: Any, free_key: dict[str, str]) -> str:
        def build() -> str:
            return choice(self._typed_pair(key, branch, free_key) for branch in branches(schema, self._root))

        return self._lark.rule((id(self._root), key, json.dumps(schema), *free_key.values()), build)

    def _typed_pair(self, key: str, schema: Schema, free_key: dict[str, str]) -> str:
        lark, pairs, kind = self._lark, self._pairs, schema["type"]
        word = pairs.type_words.get(kind) or pairs.type_words.get("integer", "")
        before = lark.text(pairs.before.replace(TYPE, word).replace(KEY, key), free_key)
        after = pairs.after.replace(KEY, key)
        if kind == "string" and pairs.quote not in ESCAPING_QUOTES:
            return f"{before} {lark.text(pairs.quote)} {self._raw(schema, pairs.quote + after, free_key)}"
        if kind == "string" and not after.strip() and not (CONSTRAINTS | _JSON_ONLY | {"enum"}) & schema.keys():
            return f"{before} {_lenient_string(pairs.quote)} {lark.text(after)}"
        style: Style = pairs.objects if kind == "object" else pairs.lists if kind == "array" else "python"
        return f"{before} {self._value(schema, style)} {lark.text(after, free_key)}"

    def _raw(self, schema: Schema, closer: str, free_key: dict[str, str]) -> str:
        """A string as it is, and the marker after it."""
        lark = self._lark
        mark = lark.mark(closer)
        if _JSON_ONLY & schema.keys() or not mark or any(mark in value for value in schema.get("enum", ())):
            raise Inexpressible
        values = choice(map(literal, schema["enum"])) + " & " if "enum" in schema else ""
        return lark.until(closer, lark.free_text([closer], values + string_lexeme(schema)), free_key)

    def _value(self, schema: Schema, style: Style) -> str:
        """A value of one type."""
        kind = schema["type"]
        if kind in ("boolean", "null"):
            words = [_WORDS[value] for value in schema.get("enum", [None] if kind == "null" else [True, False])]
            return choice(words)
        if kind == "string":
            return self._string(schema, style)
        build = partial(
            self._container if kind in ("object", "array") and style != "json" else self._json, schema, style
        )
        return self._lark.rule((id(self._root), json.dumps(schema), style), build)

    def _string(self, schema: Schema, style: Style) -> str:
        if style == "bare":
            return f"{self._lark.text(self._pairs.quote)} {self._raw(schema, self._pairs.quote, {})}"
        quoted = self._lark.named(self._json(schema))
        if "enum" in schema and not CONSTRAINTS & schema.keys():
            return choice([quoted, *(literal(repr(value)) for value in schema["enum"] if value.isprintable())])
        if (CONSTRAINTS | _JSON_ONLY) & schema.keys():
            return quoted
        return choice([quoted, r"/'([^'\\\n]|\\.)*'/"])

    def _container(self, schema: Schema, style: Style) -> str:
        """The parser takes JSON in any format, so that is for what the format's own style cannot express."""
        with suppress(Inexpressible):
            own = self._object(schema, style) if schema["type"] == "object" else self._list(schema, style)
            return choice([own, self._lark.named(self._json(schema))]) if style == "python" else own
        return self._json(schema)

    def _object(self, schema: Schema, style: Style) -> str:
        def member(key: str, value: Any, free_key: dict[str, str]) -> str:
            if style == "python" and ("'" in key or "\\" in key):
                raise Inexpressible
            return (
                f"{self._lark.text(f'{key}:' if style == 'bare' else f'{key!r}: ', free_key)} {self._any(value, style)}"
            )

        some, may_be_empty = self._members(schema, self._pair if style == "tags" else member, _separator(style))
        members = f"({some}){'?' if may_be_empty else ''}" if some else '""'
        return members if style == "tags" else f'"{{" {members} "}}"'

    def _list(self, schema: Schema, style: Style) -> str:
        items, fewest, most = schema.get("items", {}), int(schema.get("minItems", 0)), schema.get("maxItems")
        if _JSON_ONLY & schema.keys() or "enum" in schema or isinstance(items, list) or most == 0:
            raise Inexpressible
        item = self._pair(self._pairs.item, items, {}) if style == "tags" else self._lark.named(self._any(items, style))
        count = f"{{{max(0, fewest - 1)},{'' if most is None else int(most) - 1}}}" if most != 1 else ""
        more = f"({self._lark.text(_separator(style))} {item}){count}" if count else ""
        listed = f"({item} {more}){'' if fewest else '?'}"
        return listed if style == "tags" else f'"[" {listed} "]"'

    def _any(self, schema: Any, style: Style) -> str:
        return choice(self._value(branch, style) for branch in branches(schema, self._root))

    def _json(self, schema: Schema, style: Style = "json") -> str:
        """A part of the tool's schema on its own, with the definitions that it may refer to."""
        if '"$ref"' not in json.dumps(schema):
            return json_lark(schema)
        whole = {**schema, **{name: self._root[name] for name in _DEFINITIONS if name in self._root}}
        if re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', json.dumps(whole)):
            raise Inexpressible
        return json_lark(whole)


def _lenient_string(quote: str) -> str:
    """Line breaks and quotes may stand in it unescaped, unless the call could go on from the quote."""
    return rf"/{quote}([^{quote}\\]|\\(?s:.)|{quote}+[^{quote}\\,)])*{quote}+/"


def _separator(style: Style) -> str:
    return {"python": ", ", "bare": ","}.get(style, "")
