"""Loads a GGUF file, and its mmproj if it has one."""

import os
from pathlib import Path
from typing import Any

import llama_cpp

from inferq_shared.errors import InferqError
from inferq_shared.settings import ModelSettings
from inferq_worker.engines.base import EmbeddingModel, TextModel
from inferq_worker.engines.common.sizing import kv_budget_bytes
from inferq_worker.engines.llama import native
from inferq_worker.engines.llama.context import Context
from inferq_worker.engines.llama.engine import LlamaEngine
from inferq_worker.engines.llama.metadata import chat_template, is_two_way, metadata
from inferq_worker.engines.llama.native import Handle
from inferq_worker.engines.llama.pooling import load_pooling, pooling_kind
from inferq_worker.engines.llama.sizes import choose_sizes, measure
from inferq_worker.engines.llama.vision import Projector
from inferq_worker.engines.llama.vocabulary import LlamaVocabulary
from inferq_worker.engines.weights import find_weights
from inferq_worker.engines.weights.files import identify, parts_of
from inferq_worker.engines.weights.sampling import sampling_defaults
from inferq_worker.machine.placement import Share

# Working memory grows with a batch's size, and speed stops growing long before this.
_MAX_BATCH_TOKENS = 2048
# Request fields, by their names under general.sampling.
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# An adapter has no vocabulary, so all its keys lie this near the start.
_ADAPTER_HEADER_BYTES = 2**16


def load(settings: ModelSettings, share: Share) -> TextModel | EmbeddingModel:
    native.start()
    gpu = _uses_gpu(settings)
    weights = find_weights(settings)
    path, mmproj = weights["model"], weights.get("mmproj")
    model = _read(path, settings, gpu)
    device = (settings.device_of() or "gpu") if gpu else "cpu"
    if kind := pooling_kind(model, settings):
        return load_pooling(kind, model, settings, share.threads, device)
    if is_two_way(model):
        raise InferqError(f'{path} is an encoder, and writes no text. For its embeddings, set kinds = ["embedding"].')
    sizes = choose_sizes(measure(model, share.threads, gpu), settings, _kv_budget(model, settings, share, gpu))
    vocabulary = LlamaVocabulary(model)
    projector = Projector(mmproj, model, vocabulary, share.threads, gpu) if mmproj else None
    # A step is its prompt tokens and one token for each running job. In one batch, it reads the weights once.
    batch_tokens = min(settings.step_tokens + sizes.slots // 2, _MAX_BATCH_TOKENS)
    context = Context(
        model,
        slots=sizes.slots,
        capacity=sizes.capacity,
        batch_tokens=max(batch_tokens, projector.min_batch_tokens if projector else 0),
        threads=share.threads,
        gpu=gpu,
    )
    context.check_rows()
    return TextModel(
        LlamaEngine(context, sizes, projector),
        vocabulary,
        device=device,
        chat_template=chat_template(model),
        template_variables=vocabulary.template_variables,
        defaults=sampling_defaults(_stated_sampling(model), settings),
        vision=projector,
        # llama.cpp attends within each sequence only if all feeds are of one length, and otherwise across them all.
        max_drafting_jobs=4,
        weights_id=identify([*parts_of(path), *([mmproj] if mmproj else [])]),
        set_threads=lambda threads: llama_cpp.llama_set_n_threads(context.handle.pointer, threads, threads),
    )


def _kv_budget(model: Handle, settings: ModelSettings, share: Share, gpu: bool) -> int:
    """Each layer's cache lies where the layer does."""
    layers = llama_cpp.llama_model_n_layer(model.pointer)
    offloaded = 0 if not gpu else layers if (settings.gpu_layers or -1) < 0 else min(layers, settings.gpu_layers or 0)
    if settings.kv_cache_mb or not offloaded:
        return kv_budget_bytes(settings, share)
    places = [
        (kv_budget_bytes(settings, share, native.free_device_bytes()), offloaded),
        (share.cache_bytes, layers - offloaded),
    ]
    return int(min(budget * layers // held for budget, held in places if held))


def _uses_gpu(settings: ModelSettings) -> bool:
    if settings.device == "cpu" and settings.gpu_layers:
        raise InferqError(f"gpu_layers is {settings.gpu_layers}, but device is cpu.")
    if settings.device == "cpu" or settings.gpu_layers == 0:
        return False
    available: bool = llama_cpp.llama_supports_gpu_offload()
    if not available and (settings.device or settings.gpu_layers):
        raise InferqError(
            "llama.cpp sees no GPU. Remove the settings device and gpu_layers, or build it for CUDA with: "
            "CMAKE_ARGS=-DGGML_CUDA=on .venv/bin/pip install --force-reinstall --no-deps --no-cache-dir "
            f"llama-cpp-python=={llama_cpp.__version__}"
        )
    return available


def _read(path: Path, settings: ModelSettings, gpu: bool) -> Handle:
    params = llama_cpp.llama_model_default_params()
    params.n_gpu_layers = (settings.gpu_layers or -1) if gpu else 0
    _, _, index = (settings.device_of() or "").partition(":")
    if index or not gpu:
        # Otherwise the layers are spread over every GPU.
        params.split_mode = llama_cpp.LLAMA_SPLIT_MODE_NONE
        params.main_gpu = int(index) if gpu else -1
    if not (pointer := llama_cpp.llama_model_load_from_file(os.fsencode(path), params)):
        raise _refusal(path, native.take_reason())
    model = Handle(pointer, llama_cpp.llama_model_free)
    if llama_cpp.llama_model_has_encoder(pointer) or llama_cpp.llama_model_is_diffusion(pointer):
        raise InferqError(f"{path} is an encoder-decoder or a diffusion model, which this engine does not run.")
    return model


def _refusal(path: Path, reason: str) -> InferqError:
    with path.open("rb") as file:
        if b"adapter.lora.alpha" in file.read(_ADAPTER_HEADER_BYTES):
            return InferqError(f"{path} is a LoRA adapter, not a model. Merge it into its base with llama-export-lora.")
    if "unknown model architecture" in reason:
        reason += '. A newer llama-cpp-python may know it; an image model needs engine = "stable-diffusion".'
    return InferqError(f"llama.cpp cannot load {path}: {reason}")


def _stated_sampling(model: Handle) -> dict[str, Any]:
    stated = {field: metadata(model, f"general.sampling.{key}") for key, field in _SAMPLING_KEYS.items()}
    # To llama.cpp, a window of no tokens turns the penalty off.
    if metadata(model, "general.sampling.penalty_last_n") == "0":
        del stated["repetition_penalty"]
    return stated
