"""Merges a PEFT adapter, such as a LoRA, into a model's weights. peft is imported only for a model that has one."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from inferq_shared.errors import InferqError
from inferq_worker.engines.hf.failures import reading
from inferq_worker.engines.weights.integrity import read_json
from inferq_worker.engines.weights.layout import ADAPTER_CONFIG, BESIDE_WEIGHTS, CONFIG

_WHOLE_EMBEDDING = re.compile(r"\b(embed_tokens|lm_head)\.(base_layer\.)?weight$")


def read_adapter_config(folder: Path) -> Any:
    """Raises InferqError for an adapter that is not a change of weights."""
    from peft import PeftConfig

    stated = read_json(folder / ADAPTER_CONFIG)
    if stated.get("task_type") not in (None, "CAUSAL_LM"):
        raise InferqError(f"The adapter is for the task {stated['task_type']}, and not for writing text.")
    with reading(f"the {ADAPTER_CONFIG} of a PEFT adapter"):
        config: Any = PeftConfig.from_pretrained(str(folder))
    if config.is_prompt_learning or config.is_adaption_prompt or stated.get("alora_invocation_tokens"):
        kind = "activated LoRA" if stated.get("alora_invocation_tokens") else stated["peft_type"]
        raise InferqError(f"The adapter is of the kind {kind}, which cannot be merged into a model's weights.")
    return config


def link_files(target: Path, base: Path, adapter: Path) -> None:
    """Fill `target` with links to the base's files, and to the adapter's where it has its own tokenizer or template.

    The adapter itself is left out, or transformers would attach it unmerged.
    """
    own = {file.name: file for file in adapter.iterdir() if file.name.endswith(BESIDE_WEIGHTS)}
    own = {name: file for name, file in own.items() if name != CONFIG and not name.endswith((".index.json", ".py"))}
    tokenizer_config = read_json(own["tokenizer_config.json"]) if "tokenizer_config.json" in own else {}
    # A template's own file would prevail over one in the tokenizer's configuration.
    has_template = "chat_template" in tokenizer_config or any("chat_template" in name for name in own)
    inherited = {file.name: file for file in base.iterdir() if not (has_template and "chat_template" in file.name)}
    for name, file in (inherited | own).items():
        if not name.startswith("adapter_"):
            (target / name).symlink_to(file.absolute())


def merge_adapter(model: Any, folder: Path, *, prefer_float16: bool) -> Any:
    """With `prefer_float16`, bfloat16 weights become float16 first: its 3 more bits keep an adapter's small changes."""
    from peft import PeftModel, load_peft_weights

    config = read_adapter_config(folder)
    config.inference_mode = True
    with reading("the adapter, which may be for another model"):
        _fit_vocabulary(model, load_peft_weights(str(folder), device="cpu"))
        if prefer_float16:
            _to_float16(model)
        adapted: Any = PeftModel(model, config)
        # peft only warns of weights that it finds no place for, and of layers that get none.
        report = adapted.load_adapter(str(folder), "default", torch_device="cpu", strict_adapter_check="ignore")
        if strays := [*report.unexpected_keys, *report.missing_keys]:
            raise InferqError(f"The adapter does not fit this {type(model).__name__}: they differ in {strays[0]}.")
        _untie_embeddings(model)
        return adapted.merge_and_unload(safe_merge=True)


def _fit_vocabulary(model: Any, weights: dict[str, torch.Tensor]) -> None:
    """An adapter that was trained with added tokens carries whole embeddings of the new size."""
    rows = next((len(weight) for name, weight in weights.items() if _WHOLE_EMBEDDING.search(name)), None)
    if rows and rows != model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(rows, mean_resizing=False)


def _to_float16(model: Any) -> None:
    for weight in model.parameters():
        if weight.dtype == torch.bfloat16 and (narrow := weight.data.half()).isfinite().all():
            weight.data = narrow


def _untie_embeddings(model: Any) -> None:
    """A change merged into one of two tied matrices would otherwise land in both."""
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    table, head = (_innermost(layer) for layer in layers)
    if (table, head) != layers and table.weight is head.weight:
        head.weight = nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = False


def _innermost(layer: Any) -> Any:
    """The model's own layer, under whatever peft has wrapped it in."""
    for wrapped in ("token_adapter", "base_layer"):
        layer = getattr(layer, wrapped, layer)
    return layer
