"""Refuses a checkpoint that this engine cannot run, by its configuration alone. None of its own code is run."""

import re
from pathlib import Path
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, AutoConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

from inferq_shared.errors import InferqError
from inferq_shared.settings import ModelSettings
from inferq_worker.engines.hf.adapter import read_adapter_config
from inferq_worker.engines.hf.failures import reading
from inferq_worker.engines.hf.quantization import quantization_of, unreadable
from inferq_worker.engines.weights.integrity import read_json
from inferq_worker.engines.weights.layout import ADAPTER_CONFIG, CONFIG
from inferq_worker.engines.weights.modules import MODULES, pooling_kind, read_pipeline

# Such a model may load as a causal one, with its embeddings for a head, and then answers nonsense.
_OTHER_HEAD = re.compile(r"For(\w*Classification|QuestionAnswering|MultipleChoice|MaskedLM|RewardModel|Retrieval)$")
NO_POOLING_ADAPTER = "An adapter cannot be applied to an embedder or a reranker. Merge it into the model first."
_WHAT_RUNS = (
    "The transformers engine runs causal models, sentence-transformers' embedders, and cross-encoders with one label. "
    'To pool the outputs of another, set kinds = ["embedding"].'
)


def check(settings: ModelSettings, folder: Path) -> None:
    if (folder / ADAPTER_CONFIG).exists():
        read_adapter_config(folder)
        if settings.load_in_4bit:
            raise InferqError("An adapter cannot be merged into 4-bit weights. Turn load_in_4bit off.")
        if settings.pooling_kind or ((folder / MODULES).exists() and not settings.kinds):
            _require_plain_weights(settings, folder, {})
        if not (folder / CONFIG).exists():
            return
    stated = read_json(folder / CONFIG)
    if "_diffusers_version" in stated:
        raise InferqError("This is a part of a diffusers pipeline. Name its file to the stable-diffusion engine.")
    if kind := pooling_kind(settings, folder):
        _require_plain_weights(settings, folder, stated)
        read_pipeline(folder, kind)
    if not (settings.trust_remote_code and stated.get("auto_map")):
        _require_known(stated)
        if not kind:
            _require_causal(folder)
    if (folder / "hf_quant_config.json").exists() and not stated.get("quantization_config"):
        raise unreadable("modelopt")
    quantization = quantization_of(stated)
    if settings.load_in_4bit and quantization and quantization.method != "bitsandbytes":
        raise InferqError(f"The model is already quantised, with {quantization.method}. Turn load_in_4bit off.")


def _require_known(stated: dict[str, Any]) -> None:
    if (model_type := stated.get("model_type")) and model_type in CONFIG_MAPPING:
        return
    if stated.get("auto_map"):
        raise InferqError("The model needs its repository's own code. If you trust it, set trust_remote_code = true.")
    if not model_type:
        raise InferqError(f"The model's {CONFIG} has no model_type, so it is not a transformers model.")
    raise InferqError(
        f"transformers {transformers.__version__} does not know the model type {model_type!r}. "
        "Upgrade transformers, or use a GGUF of the model with the llama-cpp engine."
    )


def _require_plain_weights(settings: ModelSettings, folder: Path, stated: dict[str, Any]) -> None:
    if settings.adapter or (folder / ADAPTER_CONFIG).exists():
        raise InferqError(NO_POOLING_ADAPTER)
    if stated.get("quantization_config"):
        raise InferqError("A quantised embedder or reranker cannot be read. Use its original, or a GGUF of it.")


def _require_causal(folder: Path) -> None:
    with reading(f"the model's {CONFIG}"):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if kind := _other_kind(config):
        raise InferqError(f"This {config.model_type} model is {kind}. {_WHAT_RUNS}")


def _other_kind(config: Any) -> str | None:
    if config.is_encoder_decoder:
        return "an encoder-decoder"
    masked = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)
    # Gemma 4 says "vision" for attention that is two-way only within a picture.
    if masked or getattr(config.get_text_config(), "use_bidirectional_attention", None) in (True, "all"):
        return "an encoder"
    if heads := list(filter(_OTHER_HEAD.search, config.architectures or ())):
        return f"a {heads[0]}"
    if config.model_type not in {*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}:
        return "not one that writes text"
    return None
