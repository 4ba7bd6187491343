"""Loads an embedder or a cross-encoder, and chooses the fastest way that gives the stock model's outputs."""

from typing import Any

import numpy as np
import torch
from transformers import AutoModel, AutoModelForSequenceClassification

from inferq_shared.errors import describe
from inferq_shared.protocol.jobs import Kind
from inferq_shared.settings import ModelSettings
from inferq_worker.embedding.limits import context_for, refuse_settings, step_tokens_for
from inferq_worker.engines import kernels
from inferq_worker.engines.base import EmbeddingModel, Encoded, Frame
from inferq_worker.engines.hf.checkpoint import Checkpoint, _require_fit
from inferq_worker.engines.hf.failures import reading
from inferq_worker.engines.hf.pooling.heads import Head, activation_named
from inferq_worker.engines.hf.pooling.network import Network
from inferq_worker.engines.hf.pooling.tokenizer import PoolingTokenizer
from inferq_worker.engines.hf.pooling.unpadded import IMPLEMENTATION, UnpaddedTrunk
from inferq_worker.engines.hf.step import Unsupported
from inferq_worker.engines.hf.tokenizer import load_tokenizer
from inferq_worker.engines.packed.linear import pack_linears
from inferq_worker.engines.weights.modules import Pipeline, not_applied, read_pipeline

_SAMPLE = "The night shift left forty crates by the river gate, and nobody signed for them until Tuesday."
_WINDOWS = ("sliding_window", "local_attention", "attention_chunk_size", "window_size")
# An input that long would take too long to check at load.
_LONGEST_CHECKED_WINDOW = 1024
# How far two ways to compute an output may differ, as a share of its length.
_TOLERANCE = 1e-3


def load_pooling(kind: Kind, checkpoint: Checkpoint, settings: ModelSettings) -> EmbeddingModel:
    refuse_settings(settings, "int8", "load_in_4bit")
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
    samples = _samples(tokenizer([_SAMPLE])[0], frame, context, _window(model, context))
    vocabulary_size = model.get_input_embeddings().num_embeddings
    path = _speed_up(network, checkpoint, samples, context) if device.type == "cpu" else "batched, with padding"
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
    _require_fit(type(model).__name__, report)
    if model.config.is_encoder_decoder:
        raise not_applied("an encoder and a decoder")
    model.config.get_text_config().use_cache = False
    return model.requires_grad_(False).eval().to(checkpoint.device)


def _first_position(model: Any) -> int:
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    reserved = getattr(table, "padding_idx", None)
    return 0 if reserved is None else int(reserved) + 1


def _context_tokens(model: Any, pipeline: Pipeline, of_tokenizer: int, settings: ModelSettings, frame: Frame) -> int:
    config = model.config.get_text_config()
    positions = max(0, getattr(config, "max_position_embeddings", 0) - _first_position(model)) or None
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length, the longest input of a step would change the others' positions.
        positions = rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
    return context_for(settings, pipeline.max_tokens or of_tokenizer, positions, frame)


def _window(model: Any, context: int) -> int:
    """The longest sliding window that an input can outgrow, or 0."""
    stated = (getattr(model.config.get_text_config(), name, None) for name in _WINDOWS)
    return max((size for size in stated if isinstance(size, int) and size < context), default=0)


def _samples(tokens: list[int], frame: Frame, context: int, window: int) -> list[Encoded]:
    """Of unequal lengths, and one of them longer than the window."""
    longest = max(40, window + 16 if window <= _LONGEST_CHECKED_WINDOW else 0)
    lengths = [min(length, context - frame.size) for length in (9, longest, 2)]
    texts = [np.resize(np.roll(tokens, length), length).tolist() for length in lengths]
    return [frame.around(text[:1], text[1:]) if frame.between else frame.around(text) for text in texts]


def _speed_up(network: Network, checkpoint: Checkpoint, samples: list[Encoded], context: int) -> str:
    """Returns a few words on how the model then runs."""
    model = network.model
    packs = checkpoint.packs and kernels.usable("products")
    stock = model.config._attn_implementation
    expected = torch.cat(network.outputs(samples))
    try:
        if _window(model, context) > _LONGEST_CHECKED_WINDOW:
            raise Unsupported("its sliding window is too long to check")
        if not model._can_set_attn_implementation():
            raise Unsupported("it has its own attention")
        model.set_attn_implementation(IMPLEMENTATION)
        network.unpadded = UnpaddedTrunk(model.base_model, _first_position(model), in_integers=packs)
        with kernels.exactly():
            distance = (torch.cat(network.outputs(samples)) - expected).norm()
        if not distance <= _TOLERANCE * expected.norm():
            raise Unsupported("its outputs differ without padding")
        path = "batched"
    except Exception as error:
        path = f"batched, with padding: {error if isinstance(error, Unsupported) else describe(error)}"
        network.unpadded = None
        if model.config._attn_implementation != stock:
            model.set_attn_implementation(stock)
    if packs:
        pack_linears(model.base_model, checkpoint.packed_files, every=True)
    return path
