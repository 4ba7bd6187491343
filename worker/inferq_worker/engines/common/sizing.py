"""The KV cache's size, and the longest sequence that a job may have."""

import logging

from inferq_shared.errors import InferqError
from inferq_shared.settings import ModelSettings
from inferq_worker.engines.base import DEFAULT_CONTEXT_TOKENS
from inferq_worker.machine.placement import Share

log = logging.getLogger(__name__)


def kv_budget_bytes(settings: ModelSettings, share: Share, free_vram_bytes: int | None = None) -> int:
    """For the KV cache or for recurrent states. A GPU's workers get equal parts, and one part is left for steps."""
    if settings.kv_cache_mb:
        return settings.kv_cache_mb * 2**20
    return share.cache_bytes if free_vram_bytes is None else free_vram_bytes // (2 + share.gpu_neighbours)


def wanted_context(settings: ModelSettings, trained_tokens: int | None) -> int:
    context = settings.context_tokens or trained_tokens or DEFAULT_CONTEXT_TOKENS
    if trained_tokens and context > trained_tokens:
        raise InferqError(f"context_tokens is {context}, but the model takes at most {trained_tokens}.")
    return context


def fitted_context(settings: ModelSettings, wanted: int, capacity: int) -> int:
    """A length that the settings ask for is refused if it does not fit. The model's own is cut."""
    if capacity < (settings.context_tokens or 2):
        raise InferqError(f"The KV cache holds only {capacity} tokens. Raise kv_cache_mb, or lower context_tokens.")
    if capacity < wanted:
        log.info(
            "The KV cache limits the context to %d tokens. kv_cache_mb raises it, or on llama-cpp context_tokens.",
            capacity,
        )
    return min(wanted, capacity)
