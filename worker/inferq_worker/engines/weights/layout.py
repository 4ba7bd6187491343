"""Which of a transformers folder's files are its weights, and what a folder that has none holds instead."""

import re
from collections.abc import Sequence
from pathlib import Path

from inferq_shared.errors import InferqError
from inferq_worker.engines.weights.integrity import read_json

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
BESIDE_WEIGHTS = (".bpe", ".codes", ".jinja", ".json", ".model", ".py", ".spm", ".tiktoken", ".txt", ".vocab")
# Repositories often hold the same weights in several formats. The first of these that matches is taken.
_WEIGHTS = (r"model[^/]*\.safetensors", r"pytorch_model[^/]*\.bin", r"(?!adapter_model)[^/]*\.safetensors")
_ADAPTER_WEIGHTS = (r"adapter_model\.safetensors", r"adapter_model\.bin")
# In the order in which transformers looks for them.
_ENTRY_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def weight_names(names: Sequence[str]) -> list[str]:
    """The model's and the adapter's, in one format each."""
    return [*_first_matching(_WEIGHTS, names), *_first_matching(_ADAPTER_WEIGHTS, names)]


def names_in(folder: Path) -> list[str]:
    """Two levels deep, which is enough to tell what a wrong folder is."""
    paths = [*folder.glob("*"), *folder.glob("*/*"), *folder.glob(f"snapshots/*/{CONFIG}")]
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def weight_files(folder: Path) -> list[Path]:
    """The files that the model's weights should be in. An adapter's own folder has none."""
    present = _first_matching(_WEIGHTS, names_in(folder))
    entry = next((name for name in _ENTRY_FILES if (folder / name).exists()), None)
    if entry and entry.endswith(".json"):
        shards = sorted(set(read_json(folder / entry).get("weight_map", {}).values()))
        if missing := [name for name in shards if not (folder / name).is_file()]:
            raise InferqError(
                f"{folder} lacks {len(missing)} of its {len(shards)} shards, such as {missing[0]}. Download it again."
            )
        return [folder / name for name in shards]
    if not entry and (shard := next((name for name in present if re.search(r"\d-of-\d", name)), None)):
        raise InferqError(f"{folder} has {shard}, but not the index.json that lists the shards. Download it again.")
    return [folder / name for name in ([entry] if entry else present)]


def adapter_files(folder: Path) -> list[Path]:
    return [folder / name for name in _first_matching(_ADAPTER_WEIGHTS, names_in(folder))]


def require_checkpoint(source: str, names: Sequence[str]) -> None:
    """Refuse a folder or a repository, by its files' names, unless it holds a model or an adapter."""
    has_adapter = bool(_first_matching(_ADAPTER_WEIGHTS, names))
    if has_adapter != (ADAPTER_CONFIG in names):
        lacking = ADAPTER_CONFIG if has_adapter else "adapter_model.safetensors"
        raise InferqError(f"{source} holds an adapter, but lacks its {lacking}.")
    has_weights = bool(_first_matching(_WEIGHTS, names))
    if not has_adapter and not (has_weights and CONFIG in names):
        lacking = CONFIG if has_weights else "weights in a format that transformers reads"
        raise InferqError(f"{source} {_contents(source, names) or f'has no {lacking}'}.")


def _contents(source: str, names: Sequence[str]) -> str | None:
    def first(pattern: str) -> str | None:
        return next(iter(_first_matching([pattern], names)), None)

    if "model_index.json" in names:
        return (
            "is a diffusers pipeline. The stable-diffusion engine takes a checkpoint in one file, "
            "or a diffusion model's file with `components`"
        )
    if file := first(r"(?i)(?!.*mmproj).*\.gguf") or first(r"(?!rng_state|consolidated)[^/]*\.(pth|ckpt)"):
        return f"holds files for another engine. Name one as the source, such as {source.rstrip('/')}/{file}"
    if CONFIG not in names and (inner := first(rf".+/(adapter_)?{CONFIG}")):
        return f"is not itself a model's folder, but holds one: {Path(inner).parent}"
    return None


def _first_matching(patterns: Sequence[str], names: Sequence[str]) -> list[str]:
    return next(filter(None, ([name for name in names if re.fullmatch(form, name)] for form in patterns)), [])
