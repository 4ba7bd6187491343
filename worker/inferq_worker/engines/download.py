"""Fetches the files that each engine would load, with no model library."""

import re
from pathlib import Path

from huggingface_hub import HfApi, snapshot_download

from inferq_shared.settings import ModelSettings
from inferq_worker.engines.weights import find_file, find_mmproj

_BESIDE_WEIGHTS = (".json", ".jinja", ".model", ".py", ".tiktoken", ".txt")


def download(model: ModelSettings) -> list[Path]:
    """Where the model's files now are. An engine of your own finds its own."""
    match model.engine:
        case "transformers":
            return [_find_checkpoint(model.source)]
        case "llama-cpp":
            return [find_file(model.source, ".gguf"), *([find_mmproj(model.mmproj)] if model.mmproj else [])]
        case "rwkv":
            return [find_file(model.source, ".pth")]
        case "stable-diffusion":
            return [find_diffusion_file(source) for source in (model.source, *model.components.values())]
    return []


def find_diffusion_file(source: str) -> Path:
    return find_file(source, ".gguf" if re.search(r"gguf|:\w+$", source, re.IGNORECASE) else ".safetensors")


def checkpoint_files(names: list[str]) -> list[str]:
    """Repositories often hold the same weights in several formats, of which transformers reads one."""
    top = [name for name in names if "/" not in name]
    weights = [name for name in top if re.fullmatch(r"model.*\.safetensors", name)]
    weights = weights or [name for name in top if re.fullmatch(r"pytorch_model.*\.bin", name)]
    templates = [name for name in names if name.startswith("additional_chat_templates/")]
    return [*weights, *templates, *(name for name in top if name.endswith(_BESIDE_WEIGHTS))]


def _find_checkpoint(source: str) -> Path:
    if (folder := Path(source).expanduser()).is_dir():
        return folder
    return Path(snapshot_download(source, allow_patterns=checkpoint_files(HfApi().list_repo_files(source))))
