"""Loads a checkpoint's tokenizer."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from inferq_shared.errors import InferqError
from inferq_worker.engines.hf.failures import reading
from inferq_worker.engines.weights.integrity import read_json, require_whole

_FILES = ("tokenizer*", "vocab*", "merges.txt", "special_tokens_map.json", "tekken.json", "*.model", "*.tiktoken")
_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json")
_NO_VOCABULARY = "The model has no vocabulary: tokenizer.json, tokenizer.model, or vocab.json with merges.txt."


def load_tokenizer(folder: Path, options: dict[str, Any]) -> Any:
    try:
        with reading("the model's tokenizer"):
            tokenizer: Any = AutoTokenizer.from_pretrained(folder, **options)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InferqError(f"The model's {type(tokenizer).__name__} cannot be used without a tokenizer.json.")
        # Without its files, transformers makes a tokenizer that has special tokens and nothing else.
        if not set(tokenizer.encode("a b", add_special_tokens=False)) - set(tokenizer.all_special_ids):
            raise InferqError(_NO_VOCABULARY)
    except InferqError:
        _blame_a_file(folder)
        raise
    return tokenizer


def _blame_a_file(folder: Path) -> None:
    """Only after a failure, since a tokenizer has several formats, and the others may be damaged with no harm."""
    files = sorted({file for pattern in _FILES for file in folder.glob(pattern) if not file.is_dir()})
    for file in files:
        (read_json if file.suffix == ".json" else require_whole)(file)
    vocabulary = {file.name for file in files}.difference(_SETTINGS_FILES)
    if vocabulary in (set(), {"vocab.json"}, {"merges.txt"}):
        raise InferqError(_NO_VOCABULARY)
