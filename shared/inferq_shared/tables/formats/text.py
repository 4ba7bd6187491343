"""Opens the user's text files."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from inferq_shared.errors import InferqError


def read_text(path: Path) -> str:
    """A prompt or a schema, to which --encoding does not apply. It is read once, since it may be a pipe."""
    data = path.read_bytes()
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeError:
        raise InferqError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


@contextmanager
def open_text(path: Path, encoding: str | None = None, newline: str | None = None) -> Iterator[TextIO]:
    with path.open("rb") as start:
        encoding = encoding or json.detect_encoding(start.read(4))
    try:
        "".encode(encoding)
    except LookupError:
        raise InferqError(f"There is no encoding {encoding!r}.") from None
    try:
        with path.open(encoding=encoding, newline=newline) as file:
            yield file
    except UnicodeError:
        raise InferqError(
            f"{path} is not {encoding.upper()} text. Save it as UTF-8, or name its encoding, as in --encoding cp1252."
        ) from None
