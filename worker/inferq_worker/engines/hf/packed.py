"""Runs all of a step's feeds through a stock model as one row of tokens."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from inferq_worker.engines.base import Feed, Logits, Rows
from inferq_worker.engines.common.cells import Cells
from inferq_worker.engines.hf import tower
from inferq_worker.engines.hf.attention import IMPLEMENTATION, KvMemory, Step, Unsupported
from inferq_worker.engines.hf.plan import Span
from inferq_worker.engines.hf.vision import HfVision


class PackedEngine:
    def __init__(self, model: Any, vision: HfVision | None, slots: int, capacity: int, context_tokens: int) -> None:
        model.set_attn_implementation({"text_config": IMPLEMENTATION} if vision else IMPLEMENTATION)
        if vision and model.device.type == "cpu" and model.config.vision_config._attn_implementation == "sdpa":
            model.set_attn_implementation({"vision_config": tower.IMPLEMENTATION})
        if vision and "token_type_ids" in inspect.signature(model.forward).parameters:
            raise Unsupported("its image tokens attend to each other in both directions")
        self._vision = vision
        self._model = model
        self._device = model.device
        self._windows = layer_windows(model.config.get_text_config())
        self._cells = Cells(capacity)
        self.memory = KvMemory(capacity)
        self.slots = slots
        self.rewinds = True
        self.context_tokens = context_tokens

    @property
    def free_tokens(self) -> int:
        return self._cells.free_count

    def feed(self, feeds: Sequence[Feed]) -> Logits:
        try:
            return self._forward(feeds)
        except Exception:
            for feed in feeds:
                self._cells.truncate(feed.slot, feed.position)
            raise

    def share(self, source: int, target: int, length: int) -> int:
        self._cells.share(source, target, length)
        return length

    def free(self, slot: int) -> None:
        self._cells.truncate(slot, 0)

    @torch.inference_mode()
    def _forward(self, feeds: Sequence[Feed]) -> Logits:
        spans, row = [], 0
        for feed in feeds:
            self._cells.truncate(feed.slot, feed.position)
            self._cells.extend(feed.slot, len(feed.tokens))
            spans.append(Span(self._cells.of(feed.slot), row, len(feed.tokens)))
            row += len(feed.tokens)
        tokens, positions, _, wanted = Rows.of(feeds)
        if self._vision and min(tokens) < 0:
            inputs = {
                "inputs_embeds": self._vision.embed(
                    tokens, {t: tile for feed in feeds for t, tile in feed.tiles.items()}
                )
            }
        else:
            inputs = {"input_ids": torch.tensor([tokens], device=self._device)}
        kept = torch.tensor(wanted or [0], device=self._device)
        output = self._model(
            **inputs,
            position_ids=torch.tensor([positions], device=self._device),
            logits_to_keep=kept,
            use_cache=False,
            packed_step=Step(self.memory, spans, kept, self._windows),
        )
        logits: Logits = output.logits[0, : len(wanted)].float().cpu().numpy()
        return logits


def layer_windows(config: Any) -> list[int | None]:
    """Each layer's sliding window, as the model's own masks would have it."""
    if "mrope_section" in (getattr(config, "rope_parameters", None) or {}):
        raise Unsupported("it places images in three dimensions")
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        raise Unsupported(f"it has {', '.join(sorted(others))} layers")
    return [window if kind == "sliding_attention" else None for kind in kinds]
