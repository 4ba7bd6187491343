"""How many slots and tokens a model gets."""

import logging
from typing import NamedTuple

import llama_cpp

from inferq_shared.errors import InferqError
from inferq_shared.settings import ModelSettings
from inferq_worker.engines.base import DEFAULT_CONTEXT_TOKENS, Feed
from inferq_worker.engines.common.sizing import fitted_context, wanted_context
from inferq_worker.engines.llama.context import Context
from inferq_worker.engines.llama.native import Handle

log = logging.getLogger(__name__)

# llama.cpp writes to its whole KV cache as it starts, so unless `kv_cache_mb` is set, memory that happens to be
# free is not all taken: the cache holds this much for each running job.
_DEFAULT_JOB_TOKENS = 512


class Footprint(NamedTuple):
    token_bytes: int
    # What a slot takes whatever its length: the state of recurrent layers.
    state_bytes: int
    drops_tails: bool
    window_tokens: int
    trained_tokens: int


class Sizes(NamedTuple):
    slots: int
    capacity: int
    context_tokens: int
    rewinds: bool


def measure(model: Handle, threads: int, gpu: bool) -> Footprint:
    """By running two tokens, since each architecture lays its memory out in its own way."""
    context = Context(model, slots=1, capacity=2, batch_tokens=2, threads=threads, gpu=gpu)
    context.decode([Feed(0, 0, [0], logits=1)])
    one = context.size_bytes(0)
    context.decode([Feed(0, 1, [0], logits=1)])
    token_bytes = context.size_bytes(0) - one
    window, trained = llama_cpp.llama_model_n_swa(model.pointer), llama_cpp.llama_model_n_ctx_train(model.pointer)
    return Footprint(token_bytes, max(1, one - token_bytes), context.remove(0, 1), window, trained)


def choose_sizes(footprint: Footprint, settings: ModelSettings, budget: int) -> Sizes:
    token_bytes, state_bytes, drops_tails, window, trained = footprint
    context = wanted_context(settings, trained)
    states = (budget // 2 if token_bytes else budget) // state_bytes
    if states < 2:
        raise InferqError(f"A job's state takes {state_bytes / 2**20:.1f} MB, and too few fit. Raise kv_cache_mb.")
    slots = min(2 * settings.slots, llama_cpp.llama_max_parallel_sequences(), states)
    if slots < 2 * settings.slots:
        limit = "kv_cache_mb raises it" if slots == states else "llama.cpp allows no more"
        log.info("This model runs %d jobs at once: %s.", slots // 2, limit)
    if not token_bytes:
        # Such files give a million tokens as their length, to mean that there is no limit.
        context = settings.context_tokens or min(context, DEFAULT_CONTEXT_TOKENS)
        return Sizes(slots, slots * context, context, rewinds=False)
    capacity = min((budget - slots * state_bytes) // token_bytes, slots * context)
    if not settings.kv_cache_mb:
        modest = max(settings.context_tokens or 0, DEFAULT_CONTEXT_TOKENS, slots // 2 * _DEFAULT_JOB_TOKENS)
        capacity = min(capacity, modest)
    context = fitted_context(settings, context, capacity)
    # llama.cpp overwrites cells that have left a slot's window, however much room there is.
    return Sizes(slots, capacity, context, rewinds=drops_tails and not 0 < window <= context)
