"""What a batch run needs of its input: a table with a prompt, or a file of requests."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from inferq_shared.protocol.jobs import Json


class SourceLine(NamedTuple):
    # The same from one run to the next for as long as the request is, wherever its row moves to.
    key: str
    custom_id: str
    # Makes the line of the batch file. A photo is read only then.
    line: Callable[[], bytes]


class LineKeys:
    """Gives equal requests different keys, since each may be meant to have an answer of its own."""

    def __init__(self) -> None:
        self._seen: Counter[str] = Counter()

    def next(self, content: object) -> str:
        digest = hashlib.blake2b(ascii(content).encode(), digest_size=12).hexdigest()
        self._seen[digest] += 1
        return digest if self._seen[digest] == 1 else f"{digest}{self._seen[digest]}"


@dataclass
class Failures:
    keys: set[str] = field(default_factory=set)
    first: str | None = None

    def add(self, request: SourceLine, message: str) -> None:
        self.keys.add(request.key)
        self.first = self.first or f"{request.custom_id}: {message}"


class BatchSource(Protocol):
    endpoint: str
    # What a run must share with an earlier one to resume it.
    settings: Json
    writes_folder: bool

    def requests(self) -> Iterator[SourceLine]: ...

    def write(self, path: Path, record_of: Callable[[SourceLine], bytes]) -> Failures:
        """Write the output, given each request's line of the batch's results."""
