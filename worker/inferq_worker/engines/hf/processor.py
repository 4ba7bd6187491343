"""Loads a vision model's processor."""

from pathlib import Path
from typing import Any

from transformers import AutoProcessor


def load_processor(folder: Path, options: dict[str, Any]) -> Any:
    return AutoProcessor.from_pretrained(folder, **options)
