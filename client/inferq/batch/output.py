"""The output file or folder, which appears whole and replaces nothing unasked."""

import hashlib
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from inferq_shared.errors import InferqError


class Output:
    def __init__(self, path: Path, source: Path, is_folder: bool) -> None:
        fits = path.is_dir() if is_folder else path.is_file()
        if path.exists() and (not fits or path.samefile(source)):
            raise InferqError(f"The results cannot be written to {path}. Name a new file.")
        self.name = str(path)
        self.path = path.resolve()
        if not os.access(self.path if self.path.is_dir() else self.path.parent, os.W_OK | os.X_OK):
            raise InferqError(f"{path} cannot be written: its folder is missing or read-only.")
        self.pending = Path(f"{self.path}.pending")
        # These two are deleted freely, so their names are none that a user would choose.
        self.draft, self._lock = (self.path.with_name(f".{self.path.name}.inferq-{end}") for end in ("draft", "lock"))

    @contextmanager
    def held(self) -> Iterator[None]:
        """Two commands with one pending file would each send the work."""
        try:
            lock = FileLock(self._lock).acquire(blocking=False)
        except Timeout:
            raise InferqError(f"Another inferq batch is working on {self.name}.") from None
        with lock:
            try:
                self._drop_draft()
                yield
            finally:
                self._drop_draft()
                self._lock.unlink(missing_ok=True)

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


def digests(path: Path) -> Iterator[str]:
    for file in _files(path):
        with file.open("rb") as content:
            yield hashlib.file_digest(content, "sha256").hexdigest()


def _files(path: Path) -> list[Path]:
    return [file for file in (path.glob("[!.]*") if path.is_dir() else [path]) if file.is_file()]
