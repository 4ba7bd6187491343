"""Chooses the fastest engine that computes a model exactly, and sizes it."""

import gc
import io
import logging
from typing import Any

import numpy as np
import torch
from PIL import Image

from inferq_shared.errors import InferqError, describe
from inferq_shared.settings import ModelSettings
from inferq_worker.engines.base import Engine, Feed, Vocabulary
from inferq_worker.engines.common.sizing import fitted_context, kv_budget_bytes, wanted_context
from inferq_worker.engines.common.torch_devices import free_vram_bytes
from inferq_worker.engines.hf.attention import Unsupported
from inferq_worker.engines.hf.checkpoint import Checkpoint
from inferq_worker.engines.hf.fused import fuse_layers
from inferq_worker.engines.hf.int8 import quantize_linears
from inferq_worker.engines.hf.packed import PackedEngine
from inferq_worker.engines.hf.plain import PlainEngine
from inferq_worker.engines.hf.vision import HfVision
from inferq_worker.machine.placement import Share
from inferq_worker.text.picture import Picture, Tile, flatten

log = logging.getLogger(__name__)

_PROBE_TOKENS = 12


def build_engine(
    checkpoint: Checkpoint, processor: Any, vocabulary: Vocabulary, settings: ModelSettings, share: Share
) -> tuple[Engine, HfVision | None]:
    model = checkpoint.read(pack=checkpoint.packs)
    vision = HfVision(model, processor) if processor else None
    engine: Engine
    if bytes_per_token := _check_packing(model, vision):
        capacity, context_tokens = _sizes(model, settings, share, bytes_per_token)
        fuse_layers(model, context_tokens)
        engine = PackedEngine(model, vision, 2 * settings.slots, capacity, context_tokens)
        if settings.int8:
            quantize_linears(model, engine, vocabulary)
    elif settings.int8:
        raise InferqError("int8 needs a model whose jobs can be batched, and the log says why this one's cannot.")
    else:
        del model, vision
        gc.collect()
        model = checkpoint.read(pack=False)
        vision = HfVision(model, processor) if processor else None
        config = model.config.get_text_config()
        if getattr(config, "attn_logit_softcapping", None):
            # The default implementation leaves the cap out.
            model.set_attn_implementation("eager")
        bytes_per_token = 2 * config.num_hidden_layers * config.hidden_size * model.dtype.itemsize
        engine = PlainEngine(model, vision, 2 * settings.slots, *_sizes(model, settings, share, bytes_per_token))
    return engine, vision


def _check_packing(model: Any, vision: HfVision | None) -> int | None:
    """The KV bytes that a token takes, or None if packing cannot compute this model."""
    try:
        return _probe(model, vision)
    except Exception as error:
        reason = error if isinstance(error, Unsupported) else describe(error)
        log.warning("This model's jobs cannot be batched, and take turns instead: %s", reason)
        return None


@torch.inference_mode()
def _probe(model: Any, vision: HfVision | None) -> int:
    """Compare a packed, chunked pass with the model's own."""
    first, second = np.random.default_rng(0).integers(10, 100, size=(2, _PROBE_TOKENS)).tolist()
    inputs = [{"input_ids": torch.tensor([tokens], device=model.device)} for tokens in (first, second)]
    tiles: dict[int, Tile] = {}
    if vision:
        png = io.BytesIO()
        Image.radial_gradient("L").save(png, "PNG")
        image_tokens, tiles = flatten(vision.layout(Picture(png.getvalue(), low_detail=True)))
        second[5:5] = image_tokens
        inputs[1] = vision.native_inputs(second, tiles)
    expected = torch.cat([model(**given, use_cache=False).logits[:, -1] for given in inputs]).float().cpu()
    engine = PackedEngine(model, vision, 2, len(first) + len(second), len(second))
    engine.feed([Feed(0, 0, first[:-1], 0), Feed(1, 0, second[:5], 0)])
    actual = engine.feed([Feed(0, len(first) - 1, first[-1:], 1), Feed(1, 5, second[5:], 1, tiles)])
    error = (torch.from_numpy(actual) - expected).norm() / expected.norm()
    if not engine.memory.layers or not error < (1e-4 if model.dtype == torch.float32 else 0.1):
        raise Unsupported("packing changes its logits")
    return engine.memory.bytes_per_token


def _sizes(model: Any, settings: ModelSettings, share: Share, bytes_per_token: int) -> tuple[int, int]:
    """How many tokens the KV cache holds, and how many one job may have."""
    config = model.config.get_text_config()
    trained = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length such a model changes the rotation of every token in the pass, other jobs' too.
        trained = rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
    context = wanted_context(settings, trained)
    budget = kv_budget_bytes(settings, share, free_vram_bytes(model.device))
    capacity = min(budget // bytes_per_token, 2 * settings.slots * context)
    return capacity, fitted_context(settings, context, capacity)
