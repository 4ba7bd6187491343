"""A prompt with {column} in it. Other braces, such as those of a JSON example, are text."""

import logging
import re

from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Json
from inferq_shared.tables.formats.workbook import Uncalculated
from inferq_shared.tables.table import Table, as_text, folded

log = logging.getLogger(__name__)

_BRACES = re.compile(r"\{(\{[\w ]+\})\}|\{([^{}]+)\}")
# In braces, this is taken for a mistyped column and not for text.
_NAME = re.compile(r"\s*[^\W\d][\w \-./#()?]*")


def names_in(prompt: str) -> list[str]:
    return [found[2] for found in _BRACES.finditer(prompt) if found[2]]


def choice_of_columns(table: Table) -> str:
    return f"The columns are: {', '.join(f'{{{name.strip()}}}' for name in table.columns if name.strip())}."


def find_column(table: Table, name: str) -> int | None:
    found = _matches(table, name)
    if len(found) > 1:
        raise InferqError(f"Columns {found[0] + 1} and {found[1] + 1} are both called {name!r}. Rename one.")
    return found[0] if found else None


def cell_text(table: Table, index: int, column: int) -> str:
    if isinstance(value := table.value(index, column), Uncalculated):
        raise InferqError(
            f"Row {table.number(index)} has the formula {value} without its result. "
            "Open the workbook in a spreadsheet program and save it."
        )
    return as_text(value).replace("\r\n", "\n").strip()


class Template:
    """Unless it is `strict`, all braces stay as they are but those around a column's name."""

    def __init__(self, text: str, table: Table, *, strict: bool = True, picture_column: int | None = None) -> None:
        self._table = table
        self._strict = strict
        # Text, and the index of a column for each value.
        self._pieces: list[str | int] = []
        end = 0
        for found in _BRACES.finditer(text):
            self._pieces += [text[end : found.start()], self._piece(found)]
            end = found.end()
        self._pieces.append(text[end:])
        # The picture goes beside the text, where its path would only mislead.
        self._trims = picture_column in self._pieces
        self._pieces = [piece for piece in self._pieces if piece not in ("", picture_column)]
        self.columns = list(dict.fromkeys(piece for piece in self._pieces if isinstance(piece, int)))

    def fill(self, index: int) -> str:
        text = "".join([p if isinstance(p, str) else cell_text(self._table, index, p) for p in self._pieces])
        return text.strip() if self._trims else text

    def parts(self, index: int) -> list[Json]:
        """The same as text parts, with the values marked as ones that the worker may truncate."""
        return [
            {"type": "text", "text": piece}
            if isinstance(piece, str)
            else {"type": "text", "text": cell_text(self._table, index, piece), "truncate": True}
            for piece in self._pieces
        ]

    def _piece(self, found: re.Match[str]) -> str | int:
        if escaped := found[1]:
            return escaped if self._strict or _matches(self._table, escaped[1:-1]) else found[0]
        if (column := find_column(self._table, name := found[2])) is not None:
            return column
        if _NAME.fullmatch(name):
            if self._strict:
                hint = f"For the braces themselves, write {{{{{name}}}}}."
                raise InferqError(f"There is no column {name!r}. {choice_of_columns(self._table)} {hint}")
            log.warning(f"There is no column {name!r}, so {found[0]} is sent as it is.")
        return found[0]


def _matches(table: Table, name: str) -> list[int]:
    columns = list(enumerate(table.columns))
    return [n for n, c in columns if c == name] or [n for n, c in columns if c and folded(c) == folded(name)]
