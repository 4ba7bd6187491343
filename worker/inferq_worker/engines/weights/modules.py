"""What a checkpoint's files say of pooling, in sentence-transformers' format. A part that is not known is refused."""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Json, Kind
from inferq_shared.settings import ModelSettings
from inferq_worker.engines.weights.integrity import read_json, tensor_table
from inferq_worker.engines.weights.layout import CONFIG, weight_files

log = logging.getLogger(__name__)

MODULES = "modules.json"
# Such as 1_Pooling/config.json.
MODULE_FILE = re.compile(r"\d+_\w+/[^/]+")
MODULE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
# By the older files' names for them, in the order in which several are joined.
_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
# The Transformer module's options that are applied, or that cannot change a result.
_KNOWN_OPTIONS = {"max_seq_length", "do_lower_case", "transformer_task", "module_output_name", "unpad_inputs"}
_TASKS = {
    "embedding": ("feature-extraction", {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}),
    "rerank": ("sequence-classification", {"text": {"method": "forward", "method_output_name": "logits"}}),
}


class Module(NamedTuple):
    # Its class, such as Pooling.
    name: str
    folder: Path

    @property
    def config(self) -> Json:
        return _optional(self.folder / CONFIG)


@dataclass(frozen=True)
class Pipeline:
    # Empty if the checkpoint states no pooling.
    modes: Sequence[str] = ()
    pools_prompt: bool = True
    # Dense and Normalize.
    after_pooling: Sequence[Module] = ()
    max_tokens: int | None = None
    lower_case: bool = False
    dimensions: int | None = None
    # A cross-encoder's, as a class's full name.
    activation: str | None = None
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None


def module_weights(names: Sequence[str]) -> list[str]:
    """Of a repository's files, each module's weights in one format."""
    folders = dict.fromkeys(name.partition("/")[0] for name in names if MODULE_FILE.fullmatch(name))
    found = ([f"{folder}/{file}" for file in MODULE_WEIGHTS if f"{folder}/{file}" in names] for folder in folders)
    return [files[0] for files in found if files]


def pooling_kind(settings: ModelSettings, folder: Path) -> Kind | None:
    """None for a model that writes text."""
    if settings.kinds:
        return settings.pooling_kind
    config = read_json(folder / CONFIG)
    if _scores_pairs(config):
        return "rerank"
    if not (folder / MODULES).exists():
        return None
    if _can_chat(folder, config):
        log.info('This chat model has a %s too. For its embeddings, set kinds = ["embedding"].', MODULES)
        return None
    return "embedding"


def read_pipeline(folder: Path, kind: Kind) -> Pipeline:
    config, stated = read_json(folder / CONFIG), _optional(folder / "config_sentence_transformers.json")
    if config.get("is_encoder_decoder"):
        raise not_applied("an encoder and a decoder")
    if kind == "rerank" and not _scores_pairs(config):
        raise InferqError("A reranker must be a cross-encoder: a model for sequence classification, with one label.")
    modules, options = _modules(folder, kind), _transformer_options(folder, kind)
    pooling = modules[0].config if modules else {}
    prompts = {name: text or "" for name, text in (stated.get("prompts") or {}).items()}
    if (default := stated.get("default_prompt_name")) is not None and default not in prompts:
        raise InferqError(f"The model's default prompt, {default!r}, is not among its prompts.")
    return Pipeline(
        modes=_modes(modules[0]) if modules else (),
        pools_prompt=pooling.get("include_prompt", True),
        after_pooling=modules[1:],
        max_tokens=options.get("max_seq_length"),
        lower_case=bool(options.get("do_lower_case")),
        dimensions=stated.get("truncate_dim"),
        activation=stated.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function"),
        prompts=prompts,
        default_prompt_name=default,
    )


def not_applied(part: str) -> InferqError:
    return InferqError(f"The model has {part}, which inferq does not apply. Serve it through the engine server.")


def _scores_pairs(config: Json) -> bool:
    classifies = any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ())
    return classifies and (len(config.get("id2label") or ()) or config.get("num_labels")) == 1


def _can_chat(folder: Path, config: Json) -> bool:
    """Embedders that began as chat models keep their configuration and template, but their weights are the trunk's."""
    if not any(re.search("CausalLM|LMHead|ConditionalGeneration", name) for name in config.get("architectures") or ()):
        return False
    if not (_optional(folder / "tokenizer_config.json").get("chat_template") or any(folder.glob("chat_template.*"))):
        return False
    try:
        files = [file for file in weight_files(folder) if file.suffix == ".safetensors"]
    except InferqError:
        # The weights have yet to be downloaded, and this is asked again when they are here.
        return True
    return not any(name.startswith("layers.") for file in files for name in tensor_table(file))


def _modules(folder: Path, kind: Kind) -> list[Module]:
    """Those after the transformer."""
    if not (folder / MODULES).exists():
        return []
    try:
        listed = [(entry["type"], folder / entry["path"]) for entry in json.loads((folder / MODULES).read_bytes())]
    except (ValueError, LookupError, TypeError):
        raise InferqError(f"{folder / MODULES} is not a list of modules.") from None
    modules = []
    for place, (path, own_folder) in enumerate(listed):
        name, later = path.rpartition(".")[2], ("Dense", "Normalize") if place > 1 else ("Pooling",)
        allowed = ("Transformer",) if place == 0 else later if kind == "embedding" else ()
        if not path.startswith("sentence_transformers.") or name not in allowed or (not place and own_folder != folder):
            raise not_applied(f"the module {path}")
        modules.append(module := Module(name, own_folder))
        ends = {module.config.get(f"module_{end}_name") for end in ("input", "output")} if place else set()
        if other := ends - {None, "sentence_embedding"}:
            raise not_applied(f"a {name} module for its {other.pop()}")
    if kind == "embedding" and len(modules) < 2:
        raise InferqError(f"{folder / MODULES} lists no Pooling module.")
    return modules[1:]


def _modes(pooling: Module) -> list[str]:
    config = read_json(pooling.folder / CONFIG)
    stated = config.get("pooling_mode") or [mode for key, mode in _MODES.items() if config.get(f"pooling_mode_{key}")]
    modes = [stated] if isinstance(stated, str) else stated or ["mean"]
    if unknown := [mode for mode in modes if mode not in _MODES.values()]:
        raise not_applied(f"the pooling mode {unknown[0]}")
    return modes


def _transformer_options(folder: Path, kind: Kind) -> Json:
    path = next(iter(sorted(folder.glob("sentence_*_config.json"))), None)
    options = read_json(path) if path else {}
    task, modalities = _TASKS[kind]
    if options.get("transformer_task", task) != task:
        raise not_applied(f"the task {options['transformer_task']}")
    if (stated := options.pop("modality_config", modalities)) != modalities:
        raise not_applied(f"its own way to read {', '.join(stated)} inputs")
    if unknown := [name for name, value in options.items() if value and name not in _KNOWN_OPTIONS]:
        raise not_applied(f"the option {unknown[0]}")
    return options


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
