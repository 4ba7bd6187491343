"""Finds a transformers checkpoint's folder."""

import re
from pathlib import Path

from huggingface_hub import HfApi, snapshot_download
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError

from inferq_shared.errors import InferqError
from inferq_worker.engines.weights.hub import find_cached, no_access

_BESIDE_WEIGHTS = (".bpe", ".codes", ".jinja", ".json", ".model", ".py", ".spm", ".tiktoken", ".txt", ".vocab")
# Repositories often hold the same weights in several formats. The first of these that matches is taken.
_WEIGHTS = (r"model.*\.safetensors", r"pytorch_model.*\.bin", r".*\.safetensors")


def find_checkpoint(source: str, refresh: bool = False) -> Path:
    if (folder := Path(source).expanduser()).is_dir():
        return folder
    try:
        if not refresh and (cached := find_cached(source, checkpoint_files)):
            return cached[0]
        return Path(snapshot_download(source, allow_patterns=checkpoint_files(HfApi().list_repo_files(source))))
    except HFValidationError:
        raise InferqError(f"There is no folder {source}.") from None
    except RepositoryNotFoundError:
        raise no_access(f"folder {source}", source) from None


def checkpoint_files(names: list[str]) -> list[str]:
    top = [name for name in names if "/" not in name]
    if not (weights := next(filter(None, ([n for n in top if re.fullmatch(form, n)] for form in _WEIGHTS)), None)):
        raise InferqError("The repository has no weights in a format that transformers reads.")
    templates = [name for name in names if name.startswith("additional_chat_templates/")]
    return [*weights, *templates, *(name for name in top if name.endswith(_BESIDE_WEIGHTS))]
