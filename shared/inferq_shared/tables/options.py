"""What the user asked for."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Json

# In place of a file: standard input or output, or a table that stays in memory.
NO_FILE = Path("-")


@dataclass(frozen=True)
class BatchOptions:
    source: Path = NO_FILE
    output: Path = NO_FILE
    prompt: str | None = None
    system: str | None = None
    schema: Path | Json | None = None
    # One string holds them as a line of CSV.
    choices: str | Sequence[str] | None = None
    models: list[str] = field(default_factory=list)
    # Sent with every request.
    fields: dict[str, Any] = field(default_factory=dict)
    low_detail: bool = False
    sheet: str | None = None
    encoding: str | None = None
    limit: int | None = None
    image_column: str | None = None
    paths_as_text: bool = False
    keep_cut_off: bool = False
    truncate: bool = False
    embed: bool = False
    confidence: bool = False
    calibrate: bool = False
    # The column of known answers.
    gold: str | None = None
    # Each takes the place of its file's suffix.
    input_format: str | None = None
    output_format: str | None = None
    # Version 1 of the pending file took all of --system, picture paths and each line of a .txt as plain text.
    # It offered --choices as bare words. Its unfinished runs are resumed the same way, so their lines keep their keys.
    resumes_version_1: bool = False

    @property
    def input_suffix(self) -> str:
        return _suffix(self.source, self.input_format)

    @property
    def output_suffix(self) -> str:
        return _suffix(self.output, self.output_format)

    @property
    def writes_types(self) -> bool:
        """Whether each column of the output has one type: in Parquet, or in a table that stays in memory."""
        return self.output_suffix == ".parquet" or (self.output == NO_FILE and not self.output_format)

    @property
    def reads_folder(self) -> bool:
        # Spark and others write one Parquet table as a folder of parts.
        return self.source != NO_FILE and self.source.is_dir() and self.input_suffix != ".parquet"

    @property
    def writes_folder(self) -> bool:
        return self.output != NO_FILE and (not self.output_suffix or self.output.is_dir())


def request_fields(assignments: list[str], **named: object) -> dict[str, Any]:
    fields = {name: value for name, value in named.items() if value is not None}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals:
            raise InferqError(f"--set {assignment}: expected NAME=VALUE.")
        try:
            fields[name] = json.loads(text)
        except ValueError:
            fields[name] = text
    return fields


def _suffix(path: Path, form: str | None) -> str:
    return (f".{form.removeprefix('.')}" if form else path.suffix).lower()
