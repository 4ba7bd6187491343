"""A folder of photos, as a table with one column."""

import logging
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from inferq_shared.errors import InferqError
from inferq_shared.tables.table import Table

log = logging.getLogger(__name__)

_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx", "@eadir")


@dataclass
class Photos(Table):
    paths: list[Path] = field(default_factory=list)


def read(folder: Path, output: Path) -> Photos:
    paths, others = [], []
    for parent, folders, files in os.walk(folder, onerror=_raise):
        folders[:] = filter(_visible, folders)
        for path in (Path(parent, name) for name in filter(_visible, files)):
            if path.suffix.lower() in _SUFFIXES:
                paths.append(path)
            elif not path.name.startswith(output.name):
                others.append(path.name)
    if not paths:
        raise InferqError(f"{folder} holds no {', '.join(_SUFFIXES)} files. Convert others, such as HEIC, first.")
    if others:
        log.warning(f"Leaving out {len(others)} files that are not photos in a known format, such as {min(others)}.")
    paths.sort(key=_natural_order)
    rows = [[os.fsencode(path.relative_to(folder)).decode(errors="replace")] for path in paths]
    return Photos(["file"], rows, paths=paths)


def _visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _CLUTTER


def _raise(error: OSError) -> None:
    raise error


def _natural_order(path: Path) -> tuple[list[int | str], Path]:
    """2.jpg comes before 10.jpg."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split("([0-9]+)", str(path).casefold()))], path
