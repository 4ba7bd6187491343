"""The hub's cache and its listings. A model that is cached starts as soon with the hub away as with it there."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from huggingface_hub import HfApi, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

from inferq_shared.errors import InferqError

# huggingface_hub itself would retry a hub that is closed, busy or broken for minutes.
_LISTING_TIMEOUT_S = 1

# Picks what is wanted from a repository's file names, or raises InferqError.
Choose = Callable[[list[str]], list[str]]


def find_cached(repository: str, choose: Choose) -> tuple[Path, list[str]] | None:
    """The cached folder and the chosen names, if they are all there."""
    with suppress(LocalEntryNotFoundError, InferqError):
        folder = Path(snapshot_download(repository, local_files_only=True, allow_patterns=[]))
        names = choose([file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()])
        # Only the hub knows whether an interrupted download, or another program's, left a file out.
        if listed := _list_quickly(repository):
            names = choose(listed)
        if all((folder / name).is_file() for name in names):
            return folder, names
    return None


def no_access(path: str, repository: str) -> InferqError:
    return InferqError(
        f"There is no {path}, and the hub gives no access to a repository {repository}. "
        "If it is private or gated, set HF_TOKEN."
    )


def _list_quickly(repository: str) -> list[str] | None:
    listed: Future[list[str] | None] = Future()

    def ask() -> None:
        try:
            listed.set_result(HfApi().list_repo_files(repository))
        except Exception:
            listed.set_result(None)

    threading.Thread(target=ask, daemon=True).start()
    with suppress(TimeoutError):
        return listed.result(_LISTING_TIMEOUT_S)
    return None
