"""One prompt, put to each row of a table."""

import base64
import itertools
import json
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from inferq_shared import jsontext
from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Json
from inferq_shared.protocol.kinds import VISION
from inferq_shared.tables.formats import read_table, require_writable, write_table
from inferq_shared.tables.labels import Labels, describe, read_gold
from inferq_shared.tables.options import NO_FILE, BatchOptions
from inferq_shared.tables.prompts import Prompts, header_names
from inferq_shared.tables.question import ImageQuestion, TextQuestion
from inferq_shared.tables.source import Failures, LineKeys, RecordOf, SourceLine
from inferq_shared.tables.table import Added, Table, as_text, new_columns

log = logging.getLogger(__name__)

_SHOWN_ROWS = 20
_SHOWN_INPUT_CHARS = 120


class Rows:
    def __init__(self, options: BatchOptions, table: Table | None = None) -> None:
        """Without a `table`, it reads the options' source and checks their output."""
        self._options = options
        self._models: list[str | None] = [*options.models] or [None]
        self.writes_folder = options.writes_folder
        if options.reads_folder and (self.writes_folder or not options.prompt):
            raise InferqError("A folder needs a --prompt, and an output such as answers.csv.")
        self._question = ImageQuestion(options) if self.writes_folder else TextQuestion(options)
        self._table = read_table(options, header_names(options)) if table is None else table
        self._prompts = Prompts(options, self._table)
        if table is None:
            self._require_work()
        self._gold = None
        if options.gold and (choices := self._question.choices):
            self._gold = read_gold(
                self._table, options.gold, self._prompts.indexes, choices.labels, self._prompts.columns
            )
        self.label_reports: list[Json] = []
        self._keys = self._make_keys()
        self.kind = VISION.name if self._prompts.has_pictures else self._question.kind.name
        self.endpoint = self._question.kind.endpoint
        self.settings: Json = {
            "prompt": options.prompt,
            "models": options.models,
            "low_detail": options.low_detail,
            **({"image_column": options.image_column} if options.image_column else {}),
            **self._question.settings,
        }

    def requests(self) -> Iterator[SourceLine]:
        for (index, model), key in zip(self._places(), self._keys, strict=True):
            name = self._prompts.name(index) + self._of(model)
            yield SourceLine(key, name, partial(self._line, name, index, model))

    def previews(self) -> Iterator[Json]:
        for index in self._prompts.indexes:
            text, system, picture = self._prompts.prompt(index)
            body = self._question.body(text, system)
            preview = {"row": self._prompts.name(index), "picture": picture and str(picture)}
            yield preview | {"messages": body.get("messages") or [{"role": "user", "content": text}]}

    def write(self, path: Path, record_of: RecordOf) -> Failures:
        if self.writes_folder:
            path.mkdir()
        added, failures = self.answers(record_of, path)
        if self._options.limit:
            self._show(added)
        if self.writes_folder:
            write_table(path / "index.csv", ".csv", self._table, added)
        else:
            write_table(path, self._options.output_suffix, self._table, added, self._options.output == NO_FILE)
        return failures

    def answers(self, record_of: RecordOf, folder: Path = Path()) -> tuple[Added, Failures]:
        """The new columns. An image model's answers are saved in `folder`, and their cells name them."""
        failures, added = Failures(), Added(self._new_columns(), {})
        blank: list[Any] = [None] * len(self._question.columns)
        choices = self._question.choices
        labels = {model: Labels(choices.labels) for model in self._models} if choices else {}
        for (index, model), request in zip(self._places(), self.requests(), strict=True):
            record = json.loads(record_of(request))
            try:
                if record["error"]:
                    raise self._explained(InferqError.from_json(record["error"]))
                cells = [*self._cells(folder, index, model, response := record["response"]["body"]), None]
                if choices:
                    scores = choices.probabilities(response["choices"][0]) if self._options.calibrate else {}
                    labels[model].add(index, str(cells[0]), scores.values())
            except InferqError as error:
                failures.add(request, error.message)
                cells = [*blank, error.message]
            added.rows[index] = added.rows.get(index, []) + cells
        self._conclude(labels, added)
        for index, reason in self._prompts.skipped():
            added.rows[index] = [*blank, f"Skipped: {reason}."] * len(self._models)
        return added, failures

    def _conclude(self, labels: dict[str | None, Labels], added: Added) -> None:
        """Calibrate each model's labels in `added`, and report on them."""
        for place, (model, own) in enumerate(labels.items()):
            assert isinstance(self._question, TextQuestion)
            start = place * (len(self._question.columns) + 1)
            for index, label, probabilities in own.calibrate() if self._options.calibrate else ():
                cells = self._question.label_cells(label, probabilities)
                added.rows[index][start : start + len(cells)] = cells
            self.label_reports.append(report := {"model": model, **own.report(self._gold)})
            for text in describe(report, self._of(model)):
                log.warning(text)

    def _explained(self, error: InferqError) -> InferqError:
        if error.code == "context_length_exceeded" and not self._options.truncate:
            return InferqError(f"{error} --truncate shortens such rows.", error.code)
        return error

    def _require_work(self) -> None:
        if not self.writes_folder:
            require_writable(self._options, self._table)
        skipped = Counter(reason for _, reason in self._prompts.skipped())
        if not self._prompts.indexes:
            raise InferqError(f"There is nothing to answer: {' or '.join(skipped)} in every row.")
        for reason, count in skipped.items():
            log.warning(f"Skipping {count:,} of the rows, in which {reason}.")

    def _places(self) -> Iterator[tuple[int, str | None]]:
        return itertools.product(self._prompts.indexes, self._models)

    def _of(self, model: str | None) -> str:
        return f" ({model})" if len(self._models) > 1 else ""

    def _make_keys(self) -> list[str]:
        """Pending files hold these, so what goes into an existing option's key must never change."""
        keys, made = LineKeys(), []
        for index, model in self._places():
            text, system, picture = self._prompts.prompt(index)
            content = (text, model, picture and (picture.name + self._of(model), *picture.version()))
            made.append(keys.next((*content, system) if self._prompts.system_varies else content))
        return made

    def _line(self, name: str, index: int, model: str | None) -> bytes:
        self._prompts.require_readable(index)
        text, system, picture = self._prompts.prompt(index)
        prompt, instructions = self._prompts.truncatable(index) if self._options.truncate else (text, system)
        body = self._question.body(prompt, instructions, picture.parts(self._options.low_detail) if picture else ())
        return jsontext.dump({"custom_id": name, "body": {"model": model, **body} if model else body})

    def _new_columns(self) -> list[str]:
        names = [name + self._of(model) for model in self._models for name in [*self._question.columns, "error"]]
        return new_columns(names, self._table.columns)

    def _cells(self, folder: Path, index: int, model: str | None, response: Json) -> list[Any]:
        if isinstance(self._question, TextQuestion):
            return self._question.cells(response)
        # ASCII, since not every file system takes more.
        start = unicodedata.normalize("NFKD", self._prompts.prompt(index).text[:40]).encode("ascii", "ignore").decode()
        words = [f"{self._table.number(index):04}", *re.findall(r"\w+", start[:40].lower())]
        if len(self._models) > 1:
            words.append(f"model{self._models.index(model) + 1}")
        name = f"{'-'.join(words)}.png"
        (folder / name).write_bytes(base64.b64decode(response["data"][0]["b64_json"]))
        return [name]

    def _show(self, added: Added) -> None:
        for index in self._prompts.indexes[:_SHOWN_ROWS]:
            inputs = [f"{name}: {_shortened(text)}" for name, text in self._prompts.inputs(index)]
            cells = zip(added.columns, added.rows[index], strict=True)
            answers = [f"{name}: {as_text(value)}" for name, value in cells if value is not None]
            log.warning(" | ".join([self._prompts.name(index), *inputs, *answers]))


def _shortened(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _SHOWN_INPUT_CHARS else f"{line[: _SHOWN_INPUT_CHARS - 1]}…"
