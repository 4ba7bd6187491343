"""One prompt, put to each row of a table."""

import base64
import itertools
import json
import logging
import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from inferq_shared import jsontext
from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Json
from inferq_shared.protocol.text.attachments import image_part
from inferq_shared.tables.formats import read_table, require_writable, write_table
from inferq_shared.tables.formats.photos import Photos
from inferq_shared.tables.options import BatchOptions
from inferq_shared.tables.question import ImageQuestion, TextQuestion
from inferq_shared.tables.source import Failures, LineKeys, SourceLine
from inferq_shared.tables.table import Added, as_text, folded, new_columns, width
from inferq_shared.tables.template import Template, names_in

log = logging.getLogger(__name__)

_SHOWN_ROWS = 20
_SKIPPED = "Skipped: the prompt's columns are empty."


class Rows:
    def __init__(self, options: BatchOptions) -> None:
        self._options = options
        self._models: list[str | None] = [*options.models] or [None]
        self.writes_folder = not options.output.suffix or options.output.is_dir()
        if options.source.is_dir() and (self.writes_folder or not options.prompt):
            raise InferqError("A folder of photos needs a --prompt, and an output such as captions.csv.")
        if options.low_detail and not options.source.is_dir():
            raise InferqError("--low-detail is for a folder of photos.")
        self._question = ImageQuestion(options) if self.writes_folder else TextQuestion(options)
        self.kind, self.endpoint = self._question.kind.name, self._question.kind.endpoint
        self._table = read_table(options, names_in(options.prompt or "{prompt}"))
        if not self.writes_folder:
            require_writable(options.output, self._table)
        self._prompts = self._fill()
        self.settings: Json = {
            "prompt": options.prompt,
            "models": options.models,
            "low_detail": options.low_detail,
            "instructions": self._question.system,
            **self._question.fields,
        }

    def requests(self) -> Iterator[SourceLine]:
        keys = LineKeys()
        for (index, prompt), model in itertools.product(self._prompts.items(), self._models):
            photo = self._table.paths[index] if isinstance(self._table, Photos) else None
            name = self._name(index) + (f" ({model})" if len(self._models) > 1 else "")
            key = keys.next((prompt, model, photo and (name, _version(photo))))
            yield SourceLine(key, name, partial(self._line, name, prompt, model, photo))

    def write(self, path: Path, record_of: Callable[[SourceLine], bytes]) -> Failures:
        if self.writes_folder:
            path.mkdir()
        failures, added = Failures(), Added(self._new_columns(), {})
        blank: list[Any] = [None] * len(self._question.columns)
        places = itertools.product(self._prompts, self._models)
        for (index, model), request in zip(places, self.requests(), strict=True):
            record = json.loads(record_of(request))
            try:
                if record["error"]:
                    raise InferqError.from_json(record["error"])
                cells = [*self._cells(path, index, model, record["response"]["body"]), None]
            except InferqError as error:
                failures.add(request, error.message)
                cells = [*blank, error.message]
            added.rows.setdefault(index, []).extend(cells)
        if self._options.limit:
            self._show(added)
        for index in range(max(self._prompts) if self._options.limit else len(self._table.rows)):
            if index not in added.rows and width(self._table.rows[index]):
                added.rows[index] = [*blank, _SKIPPED] * len(self._models)
        if self.writes_folder:
            write_table(path / "index.csv", ".csv", self._table, added)
        else:
            write_table(path, self._options.output.suffix, self._table, added)
        return failures

    def _fill(self) -> dict[int, str]:
        """The prompts, by row index."""
        if not any(map(width, self._table.rows)):
            raise InferqError(f"{self._options.source} has no rows to answer.")
        # Without --prompt, a column of that name holds the prompts.
        template = Template("", self._table)
        if self._options.prompt or "prompt" in map(folded, self._table.columns):
            template = Template(self._options.prompt or "{prompt}", self._table)
        if not template.columns and not isinstance(self._table, Photos):
            raise InferqError(f"Give a --prompt that names a column in braces. {template.choice_of_columns}")
        filled = ((index, prompt) for index in range(len(self._table.rows)) if (prompt := template.fill(index)))
        if not (prompts := dict(itertools.islice(filled, self._options.limit))):
            raise InferqError(f"The prompt's columns are empty in every row of {self._options.source}.")
        if not self._options.limit and (empty := sum(bool(width(row)) for row in self._table.rows) - len(prompts)):
            log.warning(f"Skipping {empty:,} of the rows, in which the prompt's columns are empty.")
        return prompts

    def _name(self, index: int) -> str:
        return self._table.rows[index][0] if isinstance(self._table, Photos) else f"row {self._table.number(index)}"

    def _line(self, name: str, prompt: str, model: str | None, photo: Path | None) -> bytes:
        body = self._question.body(prompt, image_part(photo, self._options.low_detail) if photo else None)
        return jsontext.dump({"custom_id": name, "body": {"model": model, **body} if model else body})

    def _new_columns(self) -> list[str]:
        names = [*self._question.columns, "error"]
        if len(self._models) > 1:
            names = [f"{name} ({model})" for model in self._models for name in names]
        return new_columns(names, self._table.columns)

    def _cells(self, folder: Path, index: int, model: str | None, response: Json) -> list[Any]:
        if isinstance(self._question, TextQuestion):
            return self._question.cells(response)
        # ASCII, since not every file system takes more.
        start = unicodedata.normalize("NFKD", self._prompts[index][:40]).encode("ascii", "ignore").decode()
        words = [f"{self._table.number(index):04}", *re.findall(r"\w+", start[:40].lower())]
        if len(self._models) > 1:
            words.append(f"model{self._models.index(model) + 1}")
        name = f"{'-'.join(words)}.png"
        (folder / name).write_bytes(base64.b64decode(response["data"][0]["b64_json"]))
        return [name]

    def _show(self, added: Added) -> None:
        for index, cells in itertools.islice(added.rows.items(), _SHOWN_ROWS):
            values = (f"{name}: {as_text(v)}" for name, v in zip(added.columns, cells, strict=True) if v is not None)
            log.warning(" | ".join([self._name(index), *values]))


def _version(photo: Path) -> tuple[int, int] | None:
    """Changes when the photo does, without reading it."""
    return (photo.stat().st_size, photo.stat().st_mtime_ns) if photo.exists() else None
