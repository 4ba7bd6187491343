"""A vocabulary's marker tokens, and keeping text from turning into them."""

import itertools
import re
import secrets
from collections.abc import Iterable

from inferq_worker.text.model import Vocabulary

_BRACKETED = re.compile(r"\s*[<\[◁\]].+[>\]▷\[]\s*")
# Gemma has added tokens for HTML, and was trained to read pages with them.
_HTML_TAG = re.compile(r"</?(?!think)[a-z]+[1-6]?>")
_PUNCTUATION = re.compile(r"[^\w\s]")
_BRACKETS = "<>[]|｜/"  # noqa: RUF001
# No token joins this to the text after it.
_LEAD = "\x02"


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Finds the longest, as a group, so that splitting alternates between other text and spellings."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(spellings, key=len, reverse=True))) or '(?!)'})")


class Markers:
    """The control tokens, and the added tokens that are markup rather than words."""

    def __init__(self, vocabulary: Vocabulary, template_text: str = "", placeholder: str | None = None) -> None:
        self.vocabulary = vocabulary
        spelled = {t: vocabulary.pieces[t].decode(errors="replace") for t in vocabulary.controls | vocabulary.added}
        self.tokens = {
            spelling: token
            for token, spelling in spelled.items()
            if spelling
            and (token in vocabulary.controls or token in vocabulary.end_tokens or _is_markup(spelling, template_text))
        }
        self._spellings = any_of({*self.tokens, *([placeholder] if placeholder else [])})
        self._words = {spelling.strip(_BRACKETS) for spelling in self.tokens}
        self._cut = _secret_digits()
        # Shows where a template has put the end of a message.
        self.end_mark = _secret_digits()
        self._lead = _LEAD if vocabulary.pads_first_word else ""
        self._lead_tokens = len(vocabulary.encode(self._lead, controls=False))

    def within(self, text: str) -> dict[str, int]:
        return {spelling: token for spelling, token in self.tokens.items() if spelling in text}

    def escape(self, text: str) -> str:
        """Put a cut in each marker's spelling. `encode` tokenises the sides of a cut apart."""
        cuts = [0]
        while found := self._spellings.search(text, cuts[-1]):
            # A marker of one character is set apart whole.
            cuts += [found.start(), found.end()] if len(found[0]) == 1 else [found.start() + 1]
        return self._cut.join(text[start:end] for start, end in itertools.pairwise([*cuts, len(text)]))

    def escape_name(self, name: str) -> str:
        """Also for a template that puts its own brackets around it."""
        return name + self._cut if name.strip(_BRACKETS) in self._words else name

    def unescape(self, text: str) -> str:
        return text.replace(self._cut, "")

    def encode_text(self, text: str) -> list[int]:
        """As a part of an answer, with no marker in it."""
        return self.encode(self.escape(text), continues=True)

    def encode(self, text: str, *, continues: bool = False) -> list[int]:
        """`continues`: it is not a text's beginning, so it must not get the space that SentencePiece puts there."""
        parts = text.split(self._cut)
        tokens = []
        for n, part in enumerate(parts):
            controls = len(part) > 1 or len(parts) == 1
            if continues or n:
                tokens += self.vocabulary.encode(self._lead + part, controls=controls)[self._lead_tokens :]
            else:
                tokens += self.vocabulary.encode(part, controls=controls)
        return tokens


def _secret_digits() -> str:
    """No user can guess them, and no filter of a template changes digits."""
    return str(10**19 + secrets.randbelow(10**19))


def _is_markup(spelling: str, template_text: str) -> bool:
    if _BRACKETED.fullmatch(spelling) and not _HTML_TAG.fullmatch(spelling):
        return True
    return len(spelling.strip()) > 2 and bool(_PUNCTUATION.search(spelling)) and spelling in template_text
