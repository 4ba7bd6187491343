"""Runs any causal model, a slot at a time, on the model's own cache. Slower than packing, and shares nothing."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from inferq_worker.engines.base import Feed, Logits
from inferq_worker.engines.hf.longrope import short_context_tokens
from inferq_worker.engines.hf.survey import CACHE_NAMES, last_logits
from inferq_worker.engines.hf.vision import HfVision


@dataclass
class _Slot:
    tokens: list[int] = field(default_factory=list)
    cache: dict[str, Any] = field(default_factory=dict)
    cached: int = 0
    rope_deltas: Any = None


class PlainEngine:
    def __init__(
        self, model: Any, vision: HfVision | None, slots: int, capacity: int, context_tokens: int, takes_chunks: bool
    ) -> None:
        """Every model is right for a whole prompt and then single tokens. `takes_chunks` if also for several."""
        self._model = model
        self._vision = vision
        self._capacity = capacity
        self._takes_chunks = takes_chunks
        self._slots: defaultdict[int, _Slot] = defaultdict(_Slot)
        self.path = ""
        self.slots = slots
        self.rewinds = self.shares = False
        self.context_tokens = context_tokens
        self._short_context_tokens = short_context_tokens(model)

    @property
    def free_tokens(self) -> int:
        return self._capacity - sum(len(slot.tokens) for slot in self._slots.values())

    @torch.inference_mode()
    def feed(self, feeds: Sequence[Feed]) -> Logits:
        rows = []
        for feed in feeds:
            slot = self._slots[feed.slot]
            slot.tokens[feed.position :] = feed.tokens
            crossed = slot.cached <= self._short_context_tokens < len(slot.tokens)
            if slot.cached > feed.position or crossed or min(slot.tokens[slot.cached :]) < 0:
                slot.cache, slot.cached = {}, 0
            if feed.logits:
                steps: list[Logits] = []
                while slot.cached < len(slot.tokens) and (slot.cached or not steps):
                    end = slot.cached + 1 if slot.cached and not self._takes_chunks else len(slot.tokens)
                    steps.append(self._compute(slot, end, feed))
                rows.append(np.concatenate(steps)[-feed.logits :])
        return np.concatenate(rows) if rows else np.empty((0, 0), np.float32)

    def share(self, source: int, target: int, length: int) -> int:
        return 0

    def free(self, slot: int) -> None:
        self._slots.pop(slot, None)

    def measure(self, tokens: int) -> tuple[int, int]:
        """The cache's bytes for each token and for each slot, from a short sequence and a longer one."""
        sizes = []
        for length in (tokens, 2 * tokens):
            self.feed([Feed(0, 0, [10] * length, 1)])
            sizes.append(sum(_tensors(self._slots.pop(0).cache, set()).values()))
        per_token = max(0, -((sizes[0] - sizes[1]) // tokens))
        return per_token, max(0, sizes[0] - tokens * per_token)

    def _compute(self, slot: _Slot, end: int, feed: Feed) -> Logits:
        cache, start = slot.cache, slot.cached
        slot.cache, slot.cached = {}, 0
        tokens = slot.tokens[start:end]
        inputs = {"input_ids": torch.tensor([tokens], device=self._model.device)}
        if self._vision and min(tokens) < 0:
            inputs = self._vision.native_inputs(tokens, feed.tiles)
        # Models that place images in three dimensions keep the offset of the text after them on themselves.
        base = self._model.base_model
        if hasattr(base, "rope_deltas"):
            base.rope_deltas = slot.rope_deltas if start else None
        output = self._model(**inputs, use_cache=True, **cache, **last_logits(self._model, feed.logits))
        slot.rope_deltas = getattr(base, "rope_deltas", None)
        if name := next((name for name in CACHE_NAMES if name in output), None):
            slot.cache, slot.cached = {name: output[name]}, end
        logits: Logits = output.logits[0, -feed.logits :].float().cpu().numpy()
        return logits


def _tensors(value: Any, seen: set[int]) -> dict[int, int]:
    """The bytes of each tensor that a cache of any design holds."""
    if id(value) in seen or isinstance(value, nn.Module | type):
        return {}
    seen.add(id(value))
    if isinstance(value, Tensor):
        return {id(value): value.nbytes}
    parts = (
        value
        if isinstance(value, list | tuple)
        else (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
    )
    return {key: size for part in parts for key, size in _tensors(part, seen).items()}
