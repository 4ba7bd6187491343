"""Finds a model's files for its loader and for `inferq pull`, with no model library."""

from functools import partial
from pathlib import Path

from inferq_shared.settings import ModelSettings
from inferq_shared.settings.engines import Weights
from inferq_worker.engines.weights.adapters import pair_adapter
from inferq_worker.engines.weights.checkpoints import Check, find_checkpoint
from inferq_worker.engines.weights.files import find_file, find_mmproj, parts_of
from inferq_worker.engines.weights.integrity import require_whole
from inferq_worker.engines.weights.layout import adapter_files, weight_files


def find_weights(settings: ModelSettings, *, refresh: bool = False, check: Check | None = None) -> dict[str, Path]:
    """By the names in the engine's entry. What is cached is not downloaded again, unless `refresh` asks the hub."""
    find = partial(_find, refresh=refresh, check=check)
    wanted = settings.engine_spec.weights(settings)
    found = {name: find(weights) for name, weights in wanted.items()}
    if "model" in wanted and wanted["model"].format == "checkpoint":
        return pair_adapter(found["model"], found.get("adapter"), lambda base: find(Weights(base, "checkpoint")))
    return found


def _find(weights: Weights, refresh: bool, check: Check | None) -> Path:
    match weights.format:
        case "checkpoint":
            path = find_checkpoint(weights.source, refresh, check)
            files = [*weight_files(path), *adapter_files(path)]
        case "mmproj":
            files = [path := find_mmproj(weights.source, refresh)]
        case _:
            files = parts_of(path := find_file(weights.source, f".{weights.format}", refresh))
    for file in files:
        require_whole(file)
    return path
