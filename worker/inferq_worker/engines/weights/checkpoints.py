"""Finds a transformers checkpoint's folder, or an adapter's."""

from collections.abc import Callable
from pathlib import Path

from huggingface_hub import HfApi, snapshot_download
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError

from inferq_shared.errors import InferqError
from inferq_worker.engines.weights.hub import find_cached, no_access
from inferq_worker.engines.weights.layout import BESIDE_WEIGHTS, names_in, require_checkpoint, weight_names
from inferq_worker.engines.weights.modules import MODULE_FILE, module_weights

# Raises InferqError for a folder that cannot be run, going by its configuration alone.
Check = Callable[[Path], None]


def find_checkpoint(source: str, refresh: bool = False, check: Check | None = None) -> Path:
    """`check` sees the folder before any weights are downloaded."""
    folder = Path(source).expanduser()
    if folder.is_file():
        raise InferqError(f"{source} is a file. The transformers engine takes a model's folder.")
    try:
        if folder.is_dir():
            require_checkpoint(source, names_in(folder))
        elif not refresh and (cached := find_cached(source, checkpoint_files)):
            folder = cached[0]
        else:
            return _download(source, check)
    except HFValidationError:
        raise InferqError(f"There is no folder {source}.") from None
    except RepositoryNotFoundError:
        raise no_access(f"folder {source}", source) from None
    if check:
        check(folder)
    return folder


def checkpoint_files(names: list[str]) -> list[str]:
    if not (weights := weight_names(names)):
        raise InferqError("The repository has no weights in a format that transformers reads.")
    return [*weights, *_beside_weights(names), *module_weights(names)]


def _download(repository: str, check: Check | None) -> Path:
    names = HfApi().list_repo_files(repository)
    require_checkpoint(repository, names)
    if check:
        check(Path(snapshot_download(repository, allow_patterns=_beside_weights(names))))
    return Path(snapshot_download(repository, allow_patterns=checkpoint_files(names)))


def _beside_weights(names: list[str]) -> list[str]:
    templates = [name for name in names if name.startswith("additional_chat_templates/")]
    modules = [name for name in names if MODULE_FILE.fullmatch(name) and name.endswith(".json")]
    return [*templates, *modules, *(name for name in names if "/" not in name and name.endswith(BESIDE_WEIGHTS))]
