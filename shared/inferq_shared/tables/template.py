"""A prompt with {column} in it. Other braces, such as those of a JSON example, are text."""

import re

from inferq_shared.errors import InferqError
from inferq_shared.tables.formats.workbook import Uncalculated
from inferq_shared.tables.table import Table, as_text, folded

_BRACES = re.compile(r"\{(\{[\w ]+\})\}|\{([^{}]+)\}")
# In braces, this is taken for a mistyped column and not for text.
_NAME = re.compile(r"\s*[^\W\d][\w \-./#()?]*")


def names_in(prompt: str) -> list[str]:
    return [found[2] for found in _BRACES.finditer(prompt) if found[2]]


class Template:
    def __init__(self, prompt: str, table: Table) -> None:
        self._prompt = prompt
        self._table = table
        found = {name: self._find(name) for name in names_in(prompt)}
        self.columns = {name: column for name, column in found.items() if column is not None}

    @property
    def choice_of_columns(self) -> str:
        return f"The columns are: {', '.join(f'{{{name.strip()}}}' for name in self._table.columns if name.strip())}."

    def fill(self, index: int) -> str | None:
        """None if every cell that the prompt names is empty."""
        values = {name: self._text(index, column) for name, column in self.columns.items()}
        if values and not any(values.values()):
            return None
        return _BRACES.sub(lambda found: found[1] or values.get(found[2], found[0]), self._prompt)

    def _find(self, name: str) -> int | None:
        columns = list(enumerate(self._table.columns))
        found = [n for n, c in columns if c == name] or [n for n, c in columns if c and folded(c) == folded(name)]
        if len(found) > 1:
            raise InferqError(f"Columns {found[0] + 1} and {found[1] + 1} are both called {name!r}. Rename one.")
        if not found and _NAME.fullmatch(name):
            hint = f"For the braces themselves, write {{{{{name}}}}}."
            raise InferqError(f"There is no column {name!r}. {self.choice_of_columns} {hint}")
        return found[0] if found else None

    def _text(self, index: int, column: int) -> str:
        if isinstance(value := self._table.value(index, column), Uncalculated):
            raise InferqError(
                f"Row {self._table.number(index)} has the formula {value} without its result. "
                "Open the workbook in a spreadsheet program and save it."
            )
        return as_text(value).replace("\r\n", "\n").strip()
