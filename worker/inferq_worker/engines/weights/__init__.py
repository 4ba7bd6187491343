"""Finds a model's files for its loader and for `inferq pull`, with no model library."""

from pathlib import Path

from inferq_shared.settings import ModelSettings
from inferq_shared.settings.engines import Weights
from inferq_worker.engines.weights.checkpoints import find_checkpoint
from inferq_worker.engines.weights.files import find_file, find_mmproj


def find_weights(settings: ModelSettings, *, refresh: bool = False) -> dict[str, Path]:
    """By the names in the engine's entry. What is cached is not downloaded again, unless `refresh` asks the hub."""
    return {name: _find(weights, refresh) for name, weights in settings.engine_spec.weights(settings).items()}


def _find(weights: Weights, refresh: bool) -> Path:
    match weights.format:
        case "checkpoint":
            return find_checkpoint(weights.source, refresh)
        case "mmproj":
            return find_mmproj(weights.source, refresh)
    return find_file(weights.source, f".{weights.format}", refresh)
