"""How a model writes tool calls."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from inferq_shared.protocol.text.lark import Spacing
from inferq_worker.text.formats.notation import KEY, NAME, PLACEHOLDER, TAG, TYPE

# Of an object or a list: {"a": true}; {'a': True}; {a:true}, with the format's own quotes; or tagged like arguments.
Style = Literal["json", "python", "bare", "tags"]
# Strings in these have backslash escapes. Those in any other quotes are raw.
ESCAPING_QUOTES = ('"', "'")


@dataclass(frozen=True)
class Pairs:
    """Arguments that are written one by one: before, the value, after; with the separator between two."""

    before: str
    after: str
    separator: str = ""
    # Around a string. With none, only the schema or the type word tells "1" from 1.
    quote: str = ""
    # What `before` says for each JSON type, if it names the type.
    type_words: Mapping[str, str] = field(default_factory=dict)
    # Around some strings, such as a CDATA section.
    wrapper: tuple[str, str] = ("", "")
    objects: Style = "json"
    lists: Style = "json"
    # The key of a list's items, if they are tagged.
    item: str = ""


class Envelope(NamedTuple):
    """A JSON object that holds both the name and the arguments."""

    # The part of the head before its brace, and the part of the tail after.
    before: str
    after: str
    name_key: str
    arguments_key: str


@dataclass(frozen=True)
class CallFormat:
    """The opener; then head, arguments and tail for each call, with `between` between two; then the closer."""

    opener: str
    head: str
    tail: str
    # None if a turn holds only one call.
    between: str | None
    closer: str = ""
    # None if the arguments are a JSON object.
    pairs: Pairs | None = None
    spacing: Spacing = "spaced"
    sorted_keys: bool = False
    # The tail of a call with no arguments, if it has other white space.
    empty_tail: str | None = None
    # Heads that the model was trained on, beside its template's.
    other_heads: tuple[str, ...] = ()
    # Regular expressions for slips in the opener and head. They are parsed, but no grammar allows them.
    tolerated: tuple[str, ...] = ()

    @property
    def envelope(self) -> Envelope | None:
        before, brace, members = self.head.rpartition("{")
        rest, _, after = self.tail.partition("}")
        name = re.search(rf'"(\w+)"\s*:\s*"{NAME}"', members + rest)
        arguments = re.search(r'"(\w+)"\s*:\s*$', members)
        return Envelope(before, after, name[1], arguments[1]) if brace and name and arguments else None

    @property
    def start(self) -> str:
        """All that comes before the first call's name or JSON."""
        return self.opener + (envelope.before if (envelope := self.envelope) else self.head)

    @property
    def bare(self) -> bool:
        """No marker comes before the name, so calls are looked for only where a message begins."""
        return not re.search(r"[^\s\[({\"]", PLACEHOLDER.split(self.start)[0])

    @property
    def unmarked(self) -> bool:
        """Only the name of a tool tells a call from an answer that looks like one."""
        return self.bare and not TAG.search(self.start)

    @property
    def example(self) -> str:
        arguments = "{its arguments as JSON}"
        if pairs := self.pairs:
            before = pairs.before.replace(TYPE, pairs.type_words.get("string", ""))
            arguments = f"{before}{pairs.quote}its value{pairs.quote}{pairs.after}".replace(KEY, "an argument's name")
        text = (self.opener + self.head + arguments + self.tail + self.closer).replace(NAME, "the function's name")
        return PLACEHOLDER.sub("0", text).strip()

    @property
    def text(self) -> str:
        """Holds each of its markers."""
        pairs = [self.pairs.before, self.pairs.after, self.pairs.separator, self.pairs.quote] if self.pairs else []
        tolerated = (pattern.replace("\\", "") for pattern in self.tolerated)
        pieces = [self.opener + self.head, self.tail + (self.between or "") + self.head, self.tail + self.closer]
        return "\n".join([*pieces, *pairs, *self.other_heads, *tolerated])


# Also the stand-in, for a model whose own format is unknown or cannot hold a request's tools.
HERMES = CallFormat("", f'<tool_call>\n{{"name": "{NAME}", "arguments": ', "}\n</tool_call>", "\n")
