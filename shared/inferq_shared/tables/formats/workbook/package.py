"""The zip file that holds a workbook's parts."""

import io
import json
import posixpath
import re
import shutil
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from inferq_shared.errors import InferqError
from inferq_shared.tables.formats.workbook import markup

_MAX_UNPACKED_BYTES = 2**30
# Sheets shrink up to about 30 times, and a zip bomb about 1,000 times. A small part is harmless at any ratio.
_MAX_RATIO = 200
_SMALL_BYTES = 8 * 2**20
_DECLARATION = re.compile(rb"""<\?xml[^>]*?encoding\s*=\s*["']([\w-]+)["'][^>]*>""")


class Relationship(NamedTuple):
    # The last word of its type, such as "worksheet".
    kind: str
    part: str


class Package:
    def __init__(self, path: Path, data: bytes) -> None:
        self._zip = zipfile.ZipFile(io.BytesIO(data))
        self._entries = {_key(entry.filename): entry for entry in self._zip.infolist()}
        _require_modest(path, self._zip.infolist(), len(data))
        # Parts that are only copied would otherwise fail after every row has been answered.
        if name := self._zip.testzip():
            raise zipfile.BadZipFile(f"{name} fails its checksum")

    def __contains__(self, part: str) -> bool:
        return _key(part) in self._entries

    def read(self, part: str) -> bytes:
        """An XML part, in UTF-8, which is what edits are written in."""
        if part not in self:
            raise ValueError(f"{part} is missing")
        with self._zip.open(entry := self._entries[_key(part)]) as file:
            # Without a size, zipfile inflates all there is before it compares that with the stated size.
            data = file.read(entry.file_size)
        declaration = _DECLARATION.match(data)
        encoding = declaration[1].decode().lower() if declaration else json.detect_encoding(data)
        if encoding.startswith("utf-8"):
            return data
        return re.sub(r"^<\?xml[^>]*>", '<?xml version="1.0" encoding="UTF-8"?>', data.decode(encoding)).encode()

    def relationships(self, part: str) -> dict[str, Relationship]:
        """By id. The package's own are those of the part ""."""
        folder, name = posixpath.split(part)
        if (listing := posixpath.join(folder, "_rels", f"{name}.rels")) not in self:
            return {}
        found = {}
        for element in markup.parse(self.read(listing)).find_all("Relationship"):
            kind, target = element.attributes["Type"], element.attributes.get("Target", "").replace("\\", "/")
            target = posixpath.normpath(posixpath.join(folder, target)).lstrip("/")
            found[element.attributes["Id"]] = Relationship(kind.rpartition("/")[2], target)
        return found

    def related(self, part: str, kind: str) -> list[str]:
        return [found.part for found in self.relationships(part).values() if found.kind == kind and found.part in self]

    def copy(self, path: Path, replaced: Mapping[str, Iterable[bytes]]) -> None:
        contents = {_key(part): chunks for part, chunks in replaced.items()}
        with zipfile.ZipFile(path, "w") as output:
            for key, entry in self._entries.items():
                new = zipfile.ZipInfo(entry.filename, entry.date_time)
                new.compress_type, new.external_attr = entry.compress_type, entry.external_attr
                with output.open(new, "w") as target, self._zip.open(entry) as source:
                    if key in contents:
                        target.writelines(contents[key])
                    else:
                        shutil.copyfileobj(source, target)


def _key(part: str) -> str:
    """Part names are URIs, in which letter case does not matter."""
    return unquote(part).replace("\\", "/").lstrip("/").lower()


def _require_modest(path: Path, entries: list[zipfile.ZipInfo], packed_bytes: int) -> None:
    if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries):
        raise zipfile.BadZipFile("it is compressed in a way that OOXML does not allow")
    total = sum(entry.file_size for entry in entries)
    sizes = [(total, packed_bytes), *((entry.file_size, entry.compress_size) for entry in entries)]
    if any(unpacked > max(_SMALL_BYTES, _MAX_RATIO * packed) for unpacked, packed in sizes):
        problem = f"unpacks to {total // 2**20:,} MB, far more than a workbook of its size does. It may be a zip bomb."
    elif total > _MAX_UNPACKED_BYTES:
        problem = f"unpacks to more than {_MAX_UNPACKED_BYTES // 2**20:,} MB. Save the sheet as a .csv file."
    else:
        return
    raise InferqError(f"{path} {problem}", "too_large")
