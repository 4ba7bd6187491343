"""A grammar under construction, for a vocabulary in which some markers are tokens."""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping

from inferq_shared.protocol.text.lark import literal
from inferq_worker.text.formats.notation import ID, INDEX, PLACEHOLDER, through_first_tag
from inferq_worker.text.markers import any_of

ANY_TEXT = "/(?s:.*)/"
# The prefix of rules that end at their first match.
_LAZY = "lazy"
_PLACEHOLDERS = {ID: "/[A-Za-z0-9_-]{1,40}/", INDEX: "/[0-9]{1,4}/"}
# llguidance's lexer does not go back, so alternatives that begin alike must be cut into lexemes alike.
_LEXEME = re.compile(r"⟨\w+⟩|\w+|.", re.DOTALL)


class Inexpressible(Exception):
    """No grammar can hold this format to this schema."""


class Lark:
    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._tokens = tokens
        self._split = any_of(tokens).split
        self._rules: dict[str, str] = {}
        self._names: dict[Hashable, str] = {}

    def grammar(self, start: str) -> str:
        rules = {"start": start, **self._rules}
        return "\n".join(f"{name}{'[lazy]' * name.startswith(_LAZY)}: {rule}" for name, rule in rules.items())

    def rule(self, key: Hashable, build: Callable[[], str], prefix: str = "rule") -> str:
        """The name of a rule, which is built once for each key and may refer to itself."""
        if key not in self._names:
            count = len(self._names)
            self._names[key] = name = f"{prefix}_{count}"
            try:
                self._rules[name] = build()
            except Inexpressible:
                # The rules that were built meanwhile may refer to this one.
                for dropped in list(self._names)[count:]:
                    self._rules.pop(self._names.pop(dropped), None)
                raise
        return self._names[key]

    def named(self, expression: str) -> str:
        return self.rule(expression, lambda: expression)

    def lexeme(self, expression: str) -> str:
        return self.rule(("lexeme", expression), lambda: expression, "LEXEME")

    def text(self, text: str, placeholders: Mapping[str, str] = {}) -> str:
        """A format's text. A marker that is a token must be that token."""
        symbols, known = [], {**_PLACEHOLDERS, **placeholders}
        for n, part in enumerate(self._split(text)):
            if n % 2:
                symbols.append(f"<[{self._tokens[part]}]>")
            else:
                symbols += [known.get(lexeme) or literal(lexeme) for lexeme in _LEXEME.findall(part)]
        return " ".join(symbols) or '""'

    def padded(self, text: str) -> str:
        """The same, but the white space before it may be left out."""
        spaces = text.removesuffix(text.lstrip())
        return " ".join([*(f"{literal(space)}?" for space in spaces), self.text(text.lstrip())])

    def begins_with_token(self, text: str) -> bool:
        return len(parts := self._split(text.lstrip())) > 1 and not parts[0]

    def mark(self, text: str) -> str:
        """The beginning by which a marker is known: through its first token or tag, and before any placeholder."""
        fixed = PLACEHOLDER.split(text)[0].strip()
        parts, tagged = self._split(fixed), through_first_tag(fixed)
        return "".join(parts[:2]) if len(parts) > 1 and len(parts[0]) < len(tagged or fixed) else tagged or fixed

    def free_text(self, markers: Iterable[str], within: str = ANY_TEXT) -> str:
        """A lexeme for text that spells none of these markers, since the parser would take it at its word."""
        marks = " | ".join(literal(mark) for mark in dict.fromkeys(map(self.mark, markers)) if mark)
        return self.lexeme(f"{within} & ~({ANY_TEXT} ({marks}) {ANY_TEXT})" if marks else within)

    def until(self, marker: str, text: str = "", placeholders: Mapping[str, str] = {}) -> str:
        """Free text, or this lexeme, and then the marker. After a lexeme, its leading white space is needed too."""
        spaces = marker.removesuffix(marker.lstrip()) if text else ""
        mark = self.mark(marker)
        spelled, *tokens = self._split(mark)
        # The text could go on for ever, so what is spelled of the marker must end the same lexeme.
        if tokens:
            lexeme = self.lexeme(f"{text or self.free_text([marker])} {literal(spaces + spelled)}")
        else:
            lazy = f"{text or ANY_TEXT} {literal(spaces + spelled)}"
            lexeme = self.rule((_LAZY, lazy), lambda: lazy, _LAZY)
        return f"{lexeme} {self.text(''.join(tokens) + marker.lstrip().removeprefix(mark), placeholders)}"


def choice(alternatives: Iterable[str]) -> str:
    if not (listed := list(dict.fromkeys(alternatives))):
        raise Inexpressible
    return f"({' | '.join(listed)})"
