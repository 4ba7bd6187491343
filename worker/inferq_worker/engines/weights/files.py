"""Finds a model that is one file, or a split GGUF: on disk, or in a hub repository."""

import hashlib
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from huggingface_hub import HfApi, hf_hub_download
from huggingface_hub.errors import RemoteEntryNotFoundError, RepositoryNotFoundError

from inferq_shared.errors import InferqError
from inferq_worker.engines.weights.hub import find_cached, no_access

_HUB_SOURCE = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:[:/](?P<wanted>.+))?")
_SPLIT = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")
_SHOWN_FILES = 30


def find_file(source: str, suffix: str = "", refresh: bool = False) -> Path:
    """`source` is a path, `owner/repository/file`, or `owner/repository:TAG` with a quantisation such as Q4_K_M.

    A repository or folder alone will do if it holds one `suffix` file. Of a split GGUF, this returns the first part.
    """
    return _find(source, suffix, lambda name: name.endswith(suffix) and "mmproj" not in name.lower(), refresh)


def find_mmproj(source: str, refresh: bool = False) -> Path:
    """As `find_file`, among the vision encoders that lie beside a GGUF model."""
    return _find(source, "mmproj", lambda name: name.endswith(".gguf") and "mmproj" in name.lower(), refresh)


def parts_of(path: Path) -> list[Path]:
    """Every part of a split GGUF, given any of them. Any other file is its own only part."""
    if not (split := _SPLIT.search(path.name)):
        return [path]
    numbers = range(1, max(1, int(split[1])) + 1)
    return [path.with_name(_SPLIT.sub(f"-{number:05}-of-{split[1]}", path.name)) for number in numbers]


def identify(paths: Iterable[Path]) -> str:
    """A name for these files as they are now."""
    facts = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(paths)]
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _find(source: str, kind: str, is_kind: Callable[[str], bool], refresh: bool) -> Path:
    def choose(names: Iterable[str], tag: str | None = None) -> str:
        return _choose(source, kind, filter(is_kind, names), tag)

    path = Path(source).expanduser()
    if path.is_dir():
        path /= choose(file.name for file in path.iterdir() if file.is_file())
    hub = _HUB_SOURCE.fullmatch(source)
    # models/typo.gguf has the form of a repository's name, but is plainly meant as a path.
    if not hub or path.exists() or (len(path.parts) > 1 and path.parent.is_dir() and ":" not in source):
        if missing := [part for part in parts_of(path) if not part.is_file()]:
            raise InferqError(f"There is no file {missing[0]}.")
        return parts_of(path)[0]
    repository, wanted = hub["repository"], hub["wanted"]
    named = wanted if wanted and "." in wanted else None

    def choose_parts(names: list[str]) -> list[str]:
        return [part.as_posix() for part in parts_of(Path(named or choose(names, wanted)))]

    if not refresh and (cached := find_cached(repository, choose_parts)):
        return cached[0] / cached[1][0]
    try:
        parts = choose_parts([] if named else HfApi().list_repo_files(repository))
        files = [hf_hub_download(repository, part) for part in parts]
    except RepositoryNotFoundError:
        raise no_access(f"file {source}", repository) from None
    except RemoteEntryNotFoundError:
        raise InferqError(f"The repository {repository} lacks {parts[0]}, or a part of it.") from None
    return Path(files[0])


def _choose(source: str, kind: str, names: Iterable[str], tag: str | None) -> str:
    files = sorted({parts_of(Path(name))[0].as_posix() for name in names})
    tagged = re.compile(rf"(^|[-_./]){re.escape(tag)}[-./]" if tag else "", re.IGNORECASE)
    matching = list(filter(tagged.search, files))
    if tag and len(matching) > 1:
        # Q4_K_M also matches UD-Q4_K_M, which is another quantisation.
        matching = [name for name in matching if f"UD-{tag}".upper() not in name.upper()] or matching
    if len(matching) != 1:
        choices = ", ".join((matching or files)[:_SHOWN_FILES]) or "none"
        raise InferqError(f"{source} must name exactly one {f'{kind} file'.strip()}. There are: {choices}.")
    return matching[0]
