"""Runs any causal model, a slot at a time, on the model's own cache. Slower than packing, and shares nothing."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from inferq_worker.engines.base import Feed, Logits
from inferq_worker.engines.hf.vision import HfVision

# A model takes its cache back under the name that it returned it by.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


@dataclass
class _Slot:
    tokens: list[int] = field(default_factory=list)
    cache: dict[str, Any] = field(default_factory=dict)
    cached: int = 0
    rope_deltas: Any = None


class PlainEngine:
    def __init__(self, model: Any, vision: HfVision | None, slots: int, capacity: int, context_tokens: int) -> None:
        self._model = model
        self._vision = vision
        self._capacity = capacity
        self._slots: defaultdict[int, _Slot] = defaultdict(_Slot)
        self.slots = slots
        self.rewinds = False
        self.context_tokens = context_tokens

    @property
    def free_tokens(self) -> int:
        return self._capacity - sum(len(slot.tokens) for slot in self._slots.values())

    def feed(self, feeds: Sequence[Feed]) -> Logits:
        rows = []
        for feed in feeds:
            slot = self._slots[feed.slot]
            slot.tokens[feed.position :] = feed.tokens
            if slot.cached > feed.position:
                slot.cache, slot.cached = {}, 0
            if feed.logits:
                rows.append(self._compute(slot, feed))
        return np.concatenate(rows) if rows else np.empty((0, 0), np.float32)

    def share(self, source: int, target: int, length: int) -> int:
        return 0

    def free(self, slot: int) -> None:
        self._slots.pop(slot, None)

    @torch.inference_mode()
    def _compute(self, slot: _Slot, feed: Feed) -> Logits:
        count = feed.logits
        # Every model is right for what `generate` asks of it: a whole prompt, then single tokens.
        cache, start = (slot.cache, slot.cached) if slot.cached == len(slot.tokens) - 1 else ({}, 0)
        slot.cache, slot.cached = {}, 0
        tokens = slot.tokens[start:]
        inputs = {"input_ids": torch.tensor([tokens], device=self._model.device)}
        if self._vision and min(tokens) < 0:
            inputs = self._vision.native_inputs(tokens, feed.tiles)
        # Models that place images in three dimensions keep the offset of the text after them on themselves.
        base = self._model.base_model
        if hasattr(base, "rope_deltas"):
            base.rope_deltas = slot.rope_deltas if start else None
        trimming = {"logits_to_keep": count} if self._model._supports_logits_to_keep() else {}
        output = self._model(**inputs, use_cache=True, **cache, **trimming)
        slot.rope_deltas = getattr(base, "rope_deltas", None)
        if name := next((name for name in _CACHE_NAMES if name in output), None):
            slot.cache, slot.cached = {name: output[name]}, len(slot.tokens)
        logits: Logits = output.logits[0, -count:].float().cpu().numpy()
        return logits
