"""The output: a file or folder, which appears whole and replaces nothing unasked, or standard output."""

import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from inferq_shared.errors import InferqError
from inferq_shared.tables.options import BatchOptions
from inferq_shared.tables.source import BatchSource, Failures, RecordOf


class Output:
    def __init__(self, path: Path, source: Path, is_folder: bool) -> None:
        fits = path.is_dir() if is_folder else path.is_file()
        if path.exists() and (not fits or path.samefile(source)):
            raise InferqError(f"The results cannot be written to {path}. Name a new file.")
        self.name = str(path)
        self.path = path.resolve()
        if not os.access(self.path if self.path.is_dir() else self.path.parent, os.W_OK | os.X_OK):
            raise InferqError(f"{path} cannot be written: its folder is missing or read-only.")
        self.pending = pending_path(path)
        # These two are deleted freely, so their names are none that a user would choose.
        self.draft, self._lock = (self.path.with_name(f".{self.path.name}.inferq-{end}") for end in ("draft", "lock"))

    @contextmanager
    def held(self) -> Iterator[None]:
        with locked(self._lock, f"Another inferq batch is working on {self.name}."):
            try:
                self._drop_draft()
                yield
            finally:
                self._drop_draft()

    def require_free(self, own_digests: Collection[str]) -> None:
        if not all(digest in own_digests for digest in digests(self.path)):
            raise InferqError(f"{self.name} exists. Add --force to overwrite it.")

    def publish(self) -> None:
        if self.draft.is_file():
            self.draft.replace(self.path)
            return
        self.path.mkdir(exist_ok=True)
        for file in _files(self.draft):
            shutil.move(file, self.path / file.name)

    def _drop_draft(self) -> None:
        if self.draft.is_dir():
            shutil.rmtree(self.draft)
        self.draft.unlink(missing_ok=True)


def require_pipe(options: BatchOptions) -> None:
    if options.output_suffix in (".xlsx", ".parquet") and sys.stdout.isatty():
        raise InferqError(f"A terminal cannot show {options.output_suffix}. Redirect it, or add --output-format csv.")


def write_to_stdout(source: BatchSource, record_of: RecordOf) -> Failures:
    # The writers of workbooks and Parquet need a file.
    with tempfile.TemporaryDirectory() as folder:
        failures = source.write(draft := Path(folder, "output"), record_of)
        with draft.open("rb") as file:
            shutil.copyfileobj(file, sys.stdout.buffer)
    sys.stdout.buffer.flush()
    return failures


def pending_path(output: Path) -> Path:
    return Path(f"{output.resolve()}.pending")


@contextmanager
def locked(path: Path, refusal: str) -> Iterator[None]:
    """Two runs with one pending file would each send the work."""
    try:
        lock = FileLock(path).acquire(blocking=False)
    except Timeout:
        raise InferqError(refusal) from None
    with lock:
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def digests(path: Path) -> Iterator[str]:
    for file in _files(path):
        with file.open("rb") as content:
            yield hashlib.file_digest(content, "sha256").hexdigest()


def _files(path: Path) -> list[Path]:
    return [file for file in (path.glob("[!.]*") if path.is_dir() else [path]) if file.is_file()]
