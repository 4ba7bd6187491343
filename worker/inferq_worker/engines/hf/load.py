"""Loads a causal model, and chooses the fastest engine that computes it exactly."""

import gc
import logging
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from inferq_shared.errors import InferqError, describe
from inferq_shared.settings import ModelSettings
from inferq_worker.engines.base import DEFAULT_CONTEXT_TOKENS, Engine, Feed, TextModel
from inferq_worker.engines.hf.attention import Unsupported
from inferq_worker.engines.hf.linear import pack_linears
from inferq_worker.engines.hf.packed import PackedEngine
from inferq_worker.engines.hf.plain import PlainEngine
from inferq_worker.engines.hf.vocabulary import HfVocabulary
from inferq_worker.hardware import Share

log = logging.getLogger(__name__)

_PROBE_TOKENS = 12


def load(settings: ModelSettings, share: Share) -> TextModel:
    torch.set_num_threads(share.threads)
    device = torch.device(settings.device or ("cuda:0" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InferqError(f"There is no {device}: torch sees {torch.cuda.device_count()} GPUs.")
    model = _read(settings, device, pack=True)
    tokenizer = AutoTokenizer.from_pretrained(settings.source, trust_remote_code=False)
    declared = model.generation_config.eos_token_id
    end_tokens = {*(declared if isinstance(declared, list) else [declared]), tokenizer.eos_token_id} - {None}
    engine: Engine | None = None
    try:
        bytes_per_token = _check_packing(model)
        engine = PackedEngine(model, 2 * settings.slots, *_sizes(model, settings, share, bytes_per_token))
    except InferqError:
        raise
    except Exception as error:
        reason = error if isinstance(error, Unsupported) else describe(error)
        log.warning("This model's jobs cannot be batched, and take turns instead: %s", reason)
    if engine is None:
        del model
        gc.collect()
        model = _read(settings, device, pack=False)
        config = model.config.get_text_config()
        if getattr(config, "attn_logit_softcapping", None):
            # The default implementation leaves the cap out.
            model.set_attn_implementation("eager")
        bytes_per_token = 2 * config.num_hidden_layers * config.hidden_size * model.dtype.itemsize
        engine = PlainEngine(model, 2 * settings.slots, *_sizes(model, settings, share, bytes_per_token))
    template = tokenizer.get_chat_template() if tokenizer.chat_template else None
    return TextModel(engine, HfVocabulary(tokenizer, end_tokens), str(device), template, tokenizer.special_tokens_map)


def _read(settings: ModelSettings, device: torch.device, *, pack: bool) -> Any:
    pack = pack and device.type == "cpu" and settings.dtype is None
    model = _from_pretrained(settings, settings.dtype or ("float32" if device.type == "cpu" and not pack else "auto"))
    if pack:
        # Loading in 16 bits halves the peak memory, but also rounds constants that a few models compute.
        if any(buffer.is_floating_point() and buffer.element_size() == 2 for buffer in model.buffers()):
            model = _from_pretrained(settings, "float32")
        pack_linears(model)
        model.float()
    return model.to(device)


def _from_pretrained(settings: ModelSettings, dtype: str) -> Any:
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        settings.source, dtype=dtype, trust_remote_code=False, output_loading_info=True
    )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        # transformers would fill them with random numbers.
        raise InferqError(f"The checkpoint lacks {len(missing)} of a {type(model).__name__}'s weights: {missing[0]}.")
    return model.requires_grad_(False)


@torch.inference_mode()
def _check_packing(model: Any) -> int:
    """Compare a packed, chunked pass with the model's own. Returns the KV bytes that a token takes."""
    size = model.get_input_embeddings().num_embeddings
    first, second = np.random.default_rng(0).integers(size, size=(2, _PROBE_TOKENS)).tolist()
    expected = model(input_ids=torch.tensor([first, second], device=model.device), use_cache=False).logits[:, -1]
    engine = PackedEngine(model, 2, 2 * _PROBE_TOKENS, _PROBE_TOKENS)
    engine.feed([Feed(0, 0, first[:-1], 0), Feed(1, 0, second[:5], 0)])
    actual = engine.feed([Feed(0, _PROBE_TOKENS - 1, first[-1:], 1), Feed(1, 5, second[5:], 1)])
    error = (torch.from_numpy(actual) - expected.float().cpu()).norm() / expected.float().norm().cpu()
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
    context = settings.context_tokens or trained or DEFAULT_CONTEXT_TOKENS
    if trained and context > trained:
        raise InferqError(f"context_tokens is {context}, but the model takes at most {trained}.")
    budget = torch.cuda.mem_get_info(model.device)[0] // 2 if model.device.type == "cuda" else share.cache_bytes
    budget = settings.kv_cache_mb * 2**20 if settings.kv_cache_mb else budget
    capacity = min(budget // bytes_per_token, 2 * settings.slots * context)
    if capacity < (settings.context_tokens or 2):
        raise InferqError(f"The KV cache holds only {capacity} tokens. Raise kv_cache_mb, or lower context_tokens.")
    if capacity < context:
        log.info("The KV cache limits the context to %d tokens. kv_cache_mb raises it.", capacity)
    return capacity, min(context, capacity)
