"""What the model reads for each row of a table."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Json
from inferq_shared.tables.formats.folder import Documents, Folder, Photos
from inferq_shared.tables.formats.typed import Columnar
from inferq_shared.tables.options import BatchOptions
from inferq_shared.tables.pictures import Picture, names_a_picture, picture_named
from inferq_shared.tables.table import Table, folded, width
from inferq_shared.tables.template import Template, cell_text, choice_of_columns, find_column, names_in

# How many values show whether a column holds the paths of pictures.
_SAMPLE = 20


class Prompt(NamedTuple):
    text: str
    system: str | None
    picture: Picture | None


def header_names(options: BatchOptions) -> list[str]:
    """The columns that show which row is the header. Braces in --system may be text, so they come last."""
    names = names_in(options.prompt or "{prompt}") + ([options.image_column] if options.image_column else [])
    return names or names_in(options.system or "")


class Prompts:
    """A prompt is made when it is asked for: a long one for each row would outweigh the table."""

    def __init__(self, options: BatchOptions, table: Table) -> None:
        self._options = options
        self._table = table
        self._picture_column = self._find_picture_column()
        self.has_pictures = isinstance(table, Photos) or self._picture_column is not None
        if options.low_detail and not self.has_pictures:
            raise InferqError("--low-detail is for a folder of photos, or --image-column.")
        # Without --prompt, a column of that name holds the prompts.
        text = options.prompt or ("{prompt}" if "prompt" in map(folded, table.columns) else "")
        self._text = Template(text, table, picture_column=self._picture_column)
        system = "" if options.resumes_version_1 else options.system or ""
        self._system = Template(system, table, strict=False, picture_column=self._picture_column)
        self._fills_system = bool(system)
        self.system_varies = bool(self._system.columns)
        # Every column that the model reads as text.
        self.columns = list(dict.fromkeys([*self._text.columns, *self._system.columns]))
        self._require_columns(text)
        # A row is answered if one of these holds something.
        self._deciding = self._text.columns or self._system.columns
        if self._picture_column is not None:
            self._deciding = [self._picture_column]
        # The rows to answer.
        self.indexes = list(itertools.islice(filter(self._is_asked, range(len(table.rows))), options.limit))

    def prompt(self, index: int) -> Prompt:
        system = self._system.fill(index) if self._fills_system else self._options.system
        return Prompt(self._text.fill(index), system, self._picture(index))

    def truncatable(self, index: int) -> tuple[list[Json], list[Json] | str | None]:
        """The prompt and the system message, as parts where they hold a row's values."""
        return self._text.parts(index), self._system.parts(index) if self.system_varies else self.prompt(index).system

    def name(self, index: int) -> str:
        return self._table.name(index) if isinstance(self._table, Folder) else f"row {self._table.number(index)}"

    def inputs(self, index: int) -> Iterator[tuple[str, str]]:
        """The name and value of each cell that the row's prompt is made from."""
        pictures = [] if self._picture_column is None else [self._picture_column]
        for column in [*pictures, *self.columns]:
            yield self._table.columns[column].strip(), cell_text(self._table, index, column)

    def is_readable(self, index: int) -> bool:
        return not isinstance(self._table, Folder) or index not in self._table.faults

    def require_readable(self, index: int) -> None:
        if isinstance(self._table, Folder) and not self.is_readable(index):
            raise InferqError(self._table.faults[index])

    def skipped(self) -> Iterator[tuple[int, str]]:
        """The rows that are not answered, up to the limit, each with the reason. A blank line is not a row."""
        table, asked = self._table, set(self.indexes)
        reason = "the prompt's columns are empty" if self._picture_column is None else "the row names no picture"
        for index in range(self.indexes[-1] if len(asked) == self._options.limit else len(table.rows)):
            if index not in asked and (isinstance(table, Columnar) or width(table.rows[index])):
                yield index, table.empty.get(index, reason) if isinstance(table, Documents) else reason

    def _is_asked(self, index: int) -> bool:
        table = self._table
        if isinstance(table, Folder):
            return not isinstance(table, Documents) or index not in table.empty
        return any(cell_text(table, index, column) for column in self._deciding)

    def _picture(self, index: int) -> Picture | None:
        if self._picture_column is not None:
            return picture_named(cell_text(self._table, index, self._picture_column), self._options.source.parent)
        return self._table.pictures[index] if isinstance(self._table, Photos) else None

    def _find_picture_column(self) -> int | None:
        if (name := self._options.image_column) is None:
            return None
        if isinstance(self._table, Folder):
            raise InferqError("--image-column is for a table. A folder's photos are sent without it.")
        if (column := find_column(self._table, name)) is None:
            raise InferqError(f"--image-column: there is no column {name!r}. {choice_of_columns(self._table)}")
        return column

    def _require_columns(self, text: str) -> None:
        table, options = self._table, self._options
        if isinstance(table, Documents) and table.columns.index("text") not in self.columns:
            raise InferqError("Give a --prompt with {text} in it, which stands for each file's text.")
        if self.has_pictures and not text:
            raise InferqError("Give a --prompt that says what to ask about each picture.")
        if not self.has_pictures and not (text and self.columns):
            raise InferqError(f"Give a --prompt that names a column in braces. {choice_of_columns(table)}")
        if self.has_pictures or options.paths_as_text or options.resumes_version_1 or options.writes_folder:
            return
        for column in self.columns:
            texts = (cell_text(table, index, column) for index in range(len(table.rows))[: options.limit])
            sample = list(itertools.islice(filter(None, texts), _SAMPLE))
            if 2 * sum(names_a_picture(text, options.source.parent) for text in sample) > len(sample):
                name = table.columns[column].strip()
                raise InferqError(
                    f"The column {name!r} names pictures, and the model would read only their names. "
                    f"To send the pictures, add --image-column {name!r}. To send the names, add --paths-as-text."
                )
