"""What a batch run needs of its input: a table with a prompt, or a file of requests."""

import hashlib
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


# Gives a request's line of the batch's results.
RecordOf = Callable[[SourceLine], bytes]


class LineKeys:
    """Gives equal requests different keys, since each may be meant to have an answer of its own."""

    def __init__(self) -> None:
        self._seen: dict[str, int] = {}

    def next(self, content: object) -> str:
        digest = hashlib.blake2b(ascii(content).encode(), digest_size=12).hexdigest()
        self._seen[digest] = count = self._seen.get(digest, 0) + 1
        return digest if count == 1 else f"{digest}{count}"


@dataclass
class Failures:
    keys: set[str] = field(default_factory=set)
    first: str | None = None
    count: int = 0

    def add(self, request: SourceLine, message: str, row: str | None = None) -> None:
        """`row` is for a request that holds several."""
        self.keys.add(request.key)
        self.count += 1
        self.first = self.first or f"{row or request.custom_id}: {message}"

    def describe(self, cure: str) -> str:
        return f"{self.count:,} failed, which {cure} runs again. The first is {' '.join(str(self.first).split())}"


class BatchSource(Protocol):
    endpoint: str
    # What a run must share with an earlier one to resume it.
    settings: Json
    writes_folder: bool

    def requests(self) -> Iterator[SourceLine]: ...

    def previews(self) -> Iterator[Json]:
        """What the model would read: each `row`'s name, its `messages`, and where its `picture` is."""

    def write(self, path: Path, record_of: RecordOf) -> Failures: ...
