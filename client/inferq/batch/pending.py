"""The file beside the output that says which batches hold a run's requests."""

import os
from pathlib import Path

from pydantic import BaseModel, ValidationError

from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Json


class Part(BaseModel):
    """One batch of a run. It is noted before the batch is created, so that no batch goes unrecorded."""

    file_id: str
    endpoint: str
    batch_id: str | None = None
    # One for each line. A line whose result is not to be used again has None.
    keys: list[str | None]


class PendingRun(BaseModel):
    # A file without it is of version 1. See `BatchOptions.resumes_version_1`.
    version: int = 1
    settings: Json
    parts: list[Part] = []
    # The digests of the files that this run wrote, and so may write again.
    written: set[str] = set()
    # The output is in place, and this file stays only for the sake of failed lines.
    finished: bool = False

    def sent_keys(self) -> set[str]:
        return {key for part in self.parts for key in part.keys if key}

    def close(self, path: Path, failed: set[str]) -> None:
        """The answers have been delivered. Only a run with failed lines stays on record."""
        if not failed:
            path.unlink(missing_ok=True)
            return
        for part in self.parts:
            part.keys = [None if key in failed else key for key in part.keys]
        self.finished = True
        self.save(path)

    def save(self, path: Path) -> None:
        draft = path.with_name(f"{path.name}.new")
        with draft.open("w", encoding="utf-8") as file:
            file.write(self.model_dump_json())
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def load_pending(path: Path) -> PendingRun | None:
    try:
        return PendingRun.model_validate_json(path.read_bytes()) if path.exists() else None
    except ValidationError:
        raise InferqError(f"{path} is not a record of a batch. Move it away, or name another output.") from None
