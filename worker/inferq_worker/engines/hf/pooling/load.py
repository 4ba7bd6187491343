"""Loads an embedder or a cross-encoder."""

from typing import Any

import torch
from transformers import AutoModel, AutoModelForSequenceClassification

from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Kind
from inferq_shared.settings import ModelSettings
from inferq_worker.embedding.limits import context_for, refuse_settings, step_tokens_for
from inferq_worker.engines.base import EmbeddingModel, Frame
from inferq_worker.engines.hf.checkpoint import Checkpoint, require_fit
from inferq_worker.engines.hf.failures import reading
from inferq_worker.engines.hf.pooling.heads import Head, activation_named
from inferq_worker.engines.hf.pooling.network import Network
from inferq_worker.engines.hf.pooling.speed import sample_inputs, speed_up
from inferq_worker.engines.hf.pooling.tokenizer import PoolingTokenizer
from inferq_worker.engines.hf.pooling.unpadded import first_position
from inferq_worker.engines.hf.preflight import NO_POOLING_ADAPTER
from inferq_worker.engines.hf.tokenizer import load_tokenizer
from inferq_worker.engines.weights.modules import Pipeline, not_applied, read_pipeline

_SAMPLE = "The night shift left forty crates by the river gate, and nobody signed for them until Tuesday."


def load_pooling(kind: Kind, checkpoint: Checkpoint, settings: ModelSettings) -> EmbeddingModel:
    refuse_settings(settings, "int8", "load_in_4bit")
    # The preflight sees each folder alone, so it misses a source that is an adapter for an embedder.
    if checkpoint.adapter:
        raise InferqError(NO_POOLING_ADAPTER)
    pipeline, device = read_pipeline(checkpoint.folder, kind), checkpoint.device
    stock_tokenizer = load_tokenizer(checkpoint.folder, checkpoint.options)
    tokenizer = PoolingTokenizer(stock_tokenizer, pipeline.lower_case)
    frame = tokenizer.frame(pair=kind == "rerank")
    model = _read(kind, checkpoint, settings)
    if kind == "rerank":
        head = activation_named(pipeline.activation or "torch.nn.Sigmoid")
    else:
        causal = any(getattr(module, "is_causal", False) is True for module in model.modules())
        head = Head(pipeline, default_mode="lasttoken" if causal else "mean").to(device)
    network = Network(model, head, kind == "rerank", device)
    context = _context_tokens(model, pipeline, stock_tokenizer.model_max_length, settings, frame)
    samples = sample_inputs(model, tokenizer([_SAMPLE])[0], frame, context)
    vocabulary_size = model.get_input_embeddings().num_embeddings
    path = speed_up(network, checkpoint, samples, context) if device.type == "cpu" else "batched, with padding"
    return EmbeddingModel(
        kind,
        tokenizer,
        frame,
        vocabulary_size,
        context,
        network,
        # This also compiles what the first job would otherwise wait for.
        dimensions=network(samples).shape[1],
        step_tokens=step_tokens_for(settings, gpu=device.type != "cpu"),
        device=str(device),
        path=path,
        normalizes=isinstance(head, Head) and head.normalizes,
        truncates_left=stock_tokenizer.truncation_side == "left",
        prompts=pipeline.prompts,
        default_prompt_name=pipeline.default_prompt_name,
        set_threads=torch.set_num_threads,
        vram_bytes=torch.cuda.memory_reserved if device.type == "cuda" else None,
    )


def _read(kind: Kind, checkpoint: Checkpoint, settings: ModelSettings) -> Any:
    auto: Any = AutoModelForSequenceClassification if kind == "rerank" else AutoModel
    # On a GPU, the checkpoint's own type. A vector that is rounded to 16 bits in every layer is another vector.
    dtype = settings.dtype or ("float32" if checkpoint.device.type == "cpu" else "auto")
    options = {"use_kernels": False, "output_loading_info": True, "ignore_mismatched_sizes": True}
    with reading("the model's weights"):
        model, report = auto.from_pretrained(checkpoint.folder, dtype=dtype, **options, **checkpoint.options)
    if kind == "embedding":
        # BERT's pooler is for classifying, and its output is not read.
        report["missing_keys"] = [name for name in report["missing_keys"] if not name.startswith("pooler.")]
    require_fit(type(model).__name__, report)
    if model.config.is_encoder_decoder:
        raise not_applied("an encoder and a decoder")
    model.config.get_text_config().use_cache = False
    return model.requires_grad_(False).eval().to(checkpoint.device)


def _context_tokens(model: Any, pipeline: Pipeline, of_tokenizer: int, settings: ModelSettings, frame: Frame) -> int:
    config = model.config.get_text_config()
    positions = max(0, getattr(config, "max_position_embeddings", 0) - first_position(model)) or None
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length, the longest input of a step would change the others' positions.
        positions = rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
    return context_for(settings, pipeline.max_tokens or of_tokenizer, positions, frame)
