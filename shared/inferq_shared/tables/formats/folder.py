"""A folder as a table: a row for each photo, or for each document."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from inferq_shared.errors import InferqError
from inferq_shared.protocol.text.attachments import frames
from inferq_shared.tables import pictures
from inferq_shared.tables.formats import documents
from inferq_shared.tables.options import BatchOptions
from inferq_shared.tables.pictures import Picture
from inferq_shared.tables.table import Table, folded

log = logging.getLogger(__name__)

_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx", "@eadir")
# Of the files that are left out for one reason.
_NAMED_FILES = 50

# Paths, by the reason that they have no row.
LeftOut = defaultdict[str, list[Path]]


@dataclass
class Folder(Table):
    # Why a row's file cannot be read. Such a row fails.
    faults: dict[int, str] = field(default_factory=dict)

    def name(self, index: int) -> str:
        return str(self.rows[index][0])


@dataclass
class Photos(Folder):
    pictures: list[Picture] = field(default_factory=list)

    def name(self, index: int) -> str:
        name, _, page = self.pictures[index]
        return f"{name}, page {page[0]}" if page else name


@dataclass
class Documents(Folder):
    # Why a row has no text. Such a row is skipped.
    empty: dict[int, str] = field(default_factory=dict)


def read(options: BatchOptions, names: Collection[str]) -> Folder:
    """Its photos, unless it has none or the prompt asks for {text}."""
    folder, left_out = options.source, LeftOut(list)
    photos, texts = [], []
    for path in _files(folder, options.output, left_out):
        if (suffix := path.suffix.lower()) in pictures.SUFFIXES:
            photos.append(path)
        elif suffix in documents.SUFFIXES:
            texts.append(path)
        else:
            left_out[f"not a known kind of photo or document ({suffix or 'no suffix'})"].append(path)
    reads_texts = bool(texts) and (not photos or "text" in map(folded, names))
    if reads_texts:
        left_out["photos are not read when the prompt has {text}"] = photos
    else:
        left_out["documents are read only when the prompt has {text}"] = texts
    _report(folder, left_out)
    if not photos and not texts:
        raise InferqError(f"{folder} holds no {', '.join([*pictures.SUFFIXES, *documents.SUFFIXES])} files.")
    return _documents(folder, texts, options.encoding) if reads_texts else _photos(folder, photos)


def _files(folder: Path, output: Path, left_out: LeftOut) -> list[Path]:
    paths, output = [], output.parent.resolve() / output.name
    own = {output.name, f"{output.name}.pending"}
    for parent, folders, files in os.walk(folder, onerror=_raise):
        for name in [*folders, *files]:
            path = Path(parent, name)
            if name in own and path.parent.resolve() == output.parent:
                continue
            if not _visible(name):
                left_out["hidden, or made by the system"].append(path)
            elif path.is_dir():
                if path.is_symlink():
                    left_out["a link to a folder is not followed"].append(path)
            elif path.exists() and not path.is_file():
                left_out["not an ordinary file"].append(path)
            else:
                paths.append(path)
        folders[:] = filter(_visible, folders)
    return sorted(paths, key=_natural_order)


def _report(folder: Path, left_out: LeftOut) -> None:
    for reason, paths in left_out.items():
        if names := sorted(_name(folder, path) for path in paths):
            more = f" and {len(names) - _NAMED_FILES:,} more" if len(names) > _NAMED_FILES else ""
            log.warning(f"Leaving out {', '.join(names[:_NAMED_FILES])}{more}: {reason}.")


def _photos(folder: Path, paths: list[Path]) -> Photos:
    table = Photos(["file"], [])
    for path in paths:
        found: list[int | None] = [None]
        try:
            found = frames(path)
        except (InferqError, OSError) as error:
            table.faults[len(table.pictures)] = _printable(str(error))
        for number, frame in enumerate(found, 1):
            table.pictures.append(Picture(_name(folder, path), path, None if frame is None else (number, frame)))
    table.rows = [[picture.name] for picture in table.pictures]
    if any(picture.page for picture in table.pictures):
        table.columns.append("page")
        table.rows = [[name, page[0] if page else 1] for name, _, page in table.pictures]
    return table


def _documents(folder: Path, paths: list[Path], encoding: str | None) -> Documents:
    if any(map(documents.is_pdf, paths)):
        documents.require_library()
    table = Documents(["file", "text"], [])
    for index, path in enumerate(paths):
        text = ""
        try:
            if not (text := documents.text_of(path, encoding)):
                scan = "the PDF has no text (a scan needs OCR first)"
                table.empty[index] = scan if documents.is_pdf(path) else "the file is empty"
        except (InferqError, OSError) as error:
            table.faults[index] = _printable(str(error))
        table.rows.append([_name(folder, path), text])
    return table


def _name(folder: Path, path: Path) -> str:
    return _printable(str(path.relative_to(folder)))


def _printable(text: str) -> str:
    """A file's name need not be UTF-8."""
    return os.fsencode(text).decode(errors="replace")


def _visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _CLUTTER


def _raise(error: OSError) -> None:
    raise error


def _natural_order(path: Path) -> tuple[list[int | str], Path]:
    """2.jpg comes before 10.jpg."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split("([0-9]+)", str(path).casefold()))], path
