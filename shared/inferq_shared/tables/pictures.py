"""The picture that goes with a row: a photo from a folder, or what a cell names."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit
from urllib.request import url2pathname

from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Json
from inferq_shared.protocol.text.attachments import image_part, image_parts, url_part

SUFFIXES = (
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".webp",
    ".gif",
    ".bmp",
    ".tif",
    ".tiff",
    ".avif",
    ".heic",
    ".heif",
    ".hif",
)

_URL = re.compile("https?://|data:", re.IGNORECASE)
_SHOWN_CHARS = 200


class Picture(NamedTuple):
    # As the user wrote it, or its place in the folder.
    name: str
    # None for a URL, or if there is no such file.
    path: Path | None
    # One page of a TIFF: its number, and its frame.
    page: tuple[int, int] | None = None

    def version(self) -> tuple[object, ...]:
        """Changes when the picture does, without reading it. A first page has the version of its whole file."""
        stat = self.path.stat() if self.path and self.path.exists() else None
        later_page = [self.page[0]] if self.page and self.page[0] > 1 else []
        return (stat and (stat.st_size, stat.st_mtime_ns), *later_page)

    def parts(self, low_detail: bool) -> list[Json]:
        if self.path:
            return (
                [image_part(self.path, low_detail, self.page[1])] if self.page else image_parts(self.path, low_detail)
            )
        if _URL.match(self.name):
            return [url_part(self.name, low_detail)]
        raise InferqError(f"There is no picture {self.name[:_SHOWN_CHARS]} beside the table or in the current folder.")

    def __str__(self) -> str:
        if self.path:
            return f"{self.path}, page {self.page[0]}" if self.page else str(self.path)
        return self.name[:_SHOWN_CHARS] + ("" if _URL.match(self.name) else " (not found)")


def picture_named(text: str, folder: Path) -> Picture:
    """A relative path is looked for in `folder`, and then in the current one."""
    if _URL.match(text):
        return Picture(text, None)
    # Windows puts quotes around a copied path.
    name = url2pathname(urlsplit(text).path) if text[:6].lower() == "file:/" else text.strip('"')
    for spelling in dict.fromkeys([name, name.replace("\\", "/")]):
        for base in (folder, Path()):
            # A cell may hold anything, such as a name that is too long for a file.
            with suppress(OSError, RuntimeError):
                if (path := base / Path(spelling).expanduser()).is_file():
                    return Picture(text, path)
    return Picture(text, None)


def names_a_picture(text: str, folder: Path) -> bool:
    """A sentence that ends in a file's name does not."""
    if text[:11].lower() == "data:image/":
        return True
    name = re.split("[?#]", text)[0] if _URL.match(text) else text.strip('"')
    return name.lower().endswith(SUFFIXES) and (len(text.split()) == 1 or bool(picture_named(text, folder).path))
