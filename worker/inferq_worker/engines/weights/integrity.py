"""Tells a file that was not downloaded whole. The libraries' own errors for one mislead, or name no file."""

import json
import zipfile
from pathlib import Path
from typing import Any

from inferq_shared.errors import InferqError

# The format's own limit.
_MAX_SAFETENSORS_HEADER_BYTES = 100_000_000


def require_whole(path: Path) -> None:
    if not path.is_file():
        raise InferqError(f"There is no file {path}.")
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise InferqError(f"{path} is a git-lfs pointer, not the file itself. Run `git lfs pull` in its folder.")
    if start.lstrip().lower().startswith(b"<!doctype html"):
        raise InferqError(f"{path} is a web page, not the file itself. Download it again, by its direct link.")
    # torch saves zip archives, whose directory is at the end.
    cut_archive = start.startswith(b"PK\x03\x04") and not zipfile.is_zipfile(path)
    if cut_archive or (path.suffix == ".safetensors" and not _holds_its_tensors(path)):
        raise InferqError(f"{path} is damaged or incomplete. Download it again.")


def read_json(path: Path) -> dict[str, Any]:
    require_whole(path)
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InferqError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise InferqError(f"{path} does not hold a JSON object.")
    return content


def tensor_table(path: Path) -> dict[str, int]:
    """A safetensors file's tensors, and where in the file each ends."""
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(header_bytes, _MAX_SAFETENSORS_HEADER_BYTES)))
    return {name: 8 + header_bytes + at["data_offsets"][1] for name, at in header.items() if name != "__metadata__"}


def _holds_its_tensors(path: Path) -> bool:
    try:
        return path.stat().st_size >= max(tensor_table(path).values())
    except (AttributeError, LookupError, TypeError, ValueError):
        return False
