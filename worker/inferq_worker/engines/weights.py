"""Finds a model's files: on disk, or in a hub repository, downloading them once."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import HfApi, hf_hub_download, scan_cache_dir

from inferq_shared.errors import InferqError

_HUB_SOURCE = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:[:/](?P<wanted>.+))?")
_SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")
_SHOWN_FILES = 30


def find_file(source: str, suffix: str = "") -> Path:
    """`source` is a path, `owner/repository/file`, or `owner/repository:TAG` with a quantisation such as Q4_K_M.

    A repository or folder alone will do if it holds one `suffix` file. Of a split GGUF, this returns the first part.
    """
    path = Path(source).expanduser()
    if path.is_dir():
        return path / _choose(source, [file.name for file in path.iterdir()], None, suffix)
    if path.is_file():
        return path.with_name(_parts(path.name)[0])
    hub = _HUB_SOURCE.fullmatch(source)
    if not hub or (Path(path.parts[0]).is_dir() and path.suffix and path.parent.is_dir()):
        raise InferqError(f"There is no file {source}.")
    repository, wanted = hub["repository"], hub["wanted"]
    name = wanted if wanted and "." in wanted else _choose(source, _list(repository), wanted, suffix)
    return [Path(hf_hub_download(repository, part)) for part in _parts(name)][0]  # noqa: RUF015


def identify(paths: Iterable[Path]) -> str:
    """A name for these files as they are now."""
    facts = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(paths)]
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _list(repository: str) -> list[str]:
    """Through the download cache's own record of the repository, if the hub cannot be asked."""
    try:
        return HfApi().list_repo_files(repository)
    except Exception:
        if not (names := _cached_names(repository)):
            raise
        return names


def _cached_names(repository: str) -> list[str]:
    cached = (repo for repo in scan_cache_dir().repos if repo.repo_id == repository)
    revisions = [revision for repo in cached for revision in repo.revisions]
    return sorted({str(file.file_path.relative_to(r.snapshot_path)) for r in revisions for file in r.files})


def _choose(source: str, names: list[str], tag: str | None, suffix: str) -> str:
    models = sorted({_parts(name)[0] for name in names if name.endswith(suffix) and "mmproj" not in name.lower()})
    tagged = re.compile(rf"(^|[-./]){re.escape(tag)}[-.]", re.IGNORECASE) if tag else None
    matching = [name for name in models if not tagged or tagged.search(name)]
    if len(matching) != 1:
        choices = ", ".join((matching or models)[:_SHOWN_FILES]) or "none"
        raise InferqError(f"{source} must name exactly one {suffix} file. There are: {choices}.")
    return matching[0]


def _parts(name: str) -> list[str]:
    if not (split := _SPLIT.search(name)):
        return [name]
    return [_SPLIT.sub(f"-{number:05}-of-{split[2]}", name) for number in range(1, int(split[2]) + 1)]
