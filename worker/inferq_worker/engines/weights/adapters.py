"""Pairs a PEFT adapter's folder with its base model's."""

from collections.abc import Callable
from pathlib import Path

from inferq_shared.errors import InferqError
from inferq_worker.engines.weights.integrity import read_json
from inferq_worker.engines.weights.layout import ADAPTER_CONFIG, CONFIG, adapter_files, weight_files

_NAME_THE_BASE = "Set source to the base model, and adapter to the adapter."


def pair_adapter(model: Path, adapter: Path | None, find: Callable[[str], Path]) -> dict[str, Path]:
    """`model` may itself hold an adapter: beside its weights, or alone. Then `find` gets the base that it names."""
    if adapter and not adapter_files(adapter):
        raise InferqError(f"The setting adapter names {adapter}, which has no {ADAPTER_CONFIG}.")
    if not adapter and adapter_files(model):
        adapter = model
        if not (weight_files(model) and (model / CONFIG).exists()):
            model = _find_base(adapter, find)
    if adapter and adapter_files(model) and not (model.samefile(adapter) and weight_files(model)):
        raise InferqError(f"The base model {model} holds an adapter too, and only one can be applied.")
    return {"model": model} | ({"adapter": adapter} if adapter else {})


def _find_base(adapter: Path, find: Callable[[str], Path]) -> Path:
    if not (base := read_json(adapter / ADAPTER_CONFIG).get("base_model_name_or_path")):
        raise InferqError(f"{adapter} is an adapter that names no base model. {_NAME_THE_BASE}")
    try:
        return find(base)
    except InferqError as error:
        raise InferqError(f"{adapter} is an adapter for {base}. {error} {_NAME_THE_BASE}") from None
