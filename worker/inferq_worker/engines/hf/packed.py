"""Runs all of a step's feeds through a stock model as one row of tokens."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from inferq_worker.engines.base import Feed, Logits, Rows
from inferq_worker.engines.common.cells import Cells
from inferq_worker.engines.common.history import History
from inferq_worker.engines.common.spans import Span
from inferq_worker.engines.hf.graphs import Graphs
from inferq_worker.engines.hf.longrope import short_context_tokens
from inferq_worker.engines.hf.step import AttentionCall, Memory, Step
from inferq_worker.engines.hf.vision import HfVision, tile_ranges
from inferq_worker.text.shortlist import Shortlist

_RECOMPUTED_TOKENS = 512


@dataclass
class _Slot:
    history: History = field(default_factory=History)
    # How much of the history its cells and states hold. 0 also stands for states that a failure left half advanced.
    computed: int = 0
    long: bool = False


class PackedEngine:
    def __init__(
        self,
        model: Any,
        vision: HfVision | None,
        calls: Sequence[AttentionCall],
        memory: Memory,
        context_tokens: int,
        rewinds: bool,
    ) -> None:
        self._model = model
        self._vision = vision
        self._calls = calls
        self._device = model.device
        self._cells = Cells(memory.capacity)
        self._slots = [_Slot() for _ in range(memory.slots)]
        self.memory = memory
        self.path = ""
        self.slots = memory.slots
        self.rewinds = rewinds
        self.context_tokens = context_tokens
        self.short_context_tokens = short_context_tokens(model)
        self.graphs: Graphs | None = None
        self.shortlist: Callable[[Sequence[Feed], Sequence[float]], Sequence[Shortlist | Logits]] | None = None

    @property
    def free_tokens(self) -> int:
        return self._cells.free_count

    def feed(self, feeds: Sequence[Feed]) -> Logits:
        logits: Logits = self.feed_on_device(feeds).float().cpu().numpy()
        return logits

    @torch.inference_mode()
    def feed_on_device(self, feeds: Sequence[Feed]) -> Tensor:
        for feed in feeds:
            self._go_back(feed)
        try:
            return self._forward(feeds)
        except Exception:
            for feed in feeds:
                self._truncate(feed.slot, feed.position)
            raise

    @torch.inference_mode()
    def share(self, source: int, target: int, length: int) -> int:
        slot = self._slots[source]
        if length > slot.computed or (length < slot.computed and not self.rewinds):
            return 0
        self._cells.share(source, target, length)
        for state in self.memory.states:
            state[target] = state[source]
        self._slots[target] = _Slot(slot.history.prefix(length), length, slot.long)
        return length

    def free(self, slot: int) -> None:
        self._truncate(slot, 0)

    def _truncate(self, index: int, length: int) -> None:
        slot = self._slots[index]
        self._cells.truncate(index, length)
        if length < len(slot.history.tokens):
            slot.history = slot.history.prefix(length)
        if length < slot.computed:
            slot.computed = length if self.rewinds else 0

    def _go_back(self, feed: Feed) -> None:
        """Leave the slot at the feed's position. The scheduler sees to it that only a failure makes this compute."""
        slot = self._slots[feed.slot]
        self._truncate(feed.slot, feed.position)
        if (long := feed.long or feed.position + len(feed.tokens) > self.short_context_tokens) != slot.long:
            self._cells.truncate(feed.slot, 0)
            slot.computed, slot.long = 0, long
        while (start := slot.computed) < feed.position:
            end = min(start + _RECOMPUTED_TOKENS, feed.position)
            while slot.history.splits_tile(end):
                end += 1
            self._forward([Feed(feed.slot, start, slot.history.tokens[start:end], 0, slot.history.tiles)])

    def _forward(self, feeds: Sequence[Feed]) -> Tensor:
        rows, spans, row = Rows.of(feeds), [], 0
        for feed in feeds:
            end = feed.position + len(feed.tokens)
            # What is computed again keeps its cells, so that it needs no more room.
            self._cells.extend(feed.slot, max(0, end - len(self._cells.of(feed.slot))))
            tiles = tile_ranges(feed.tokens, feed.tiles)
            spans.append(Span(self._cells.of(feed.slot)[:end], row, len(feed.tokens), tiles, feed.seeded_from))
            row += len(feed.tokens)
            self._record(feed, tiles)
        has_pictures = self._vision and any(self._slots[feed.slot].history.tiles for feed in feeds)
        logits = self.graphs.run(rows, spans) if self.graphs and not has_pictures else None
        if logits is None:
            logits = self._run_model(feeds, rows, spans)
        for feed in feeds:
            self._slots[feed.slot].computed = feed.position + len(feed.tokens)
        return logits

    def _run_model(self, feeds: Sequence[Feed], rows: Rows, spans: list[Span]) -> Tensor:
        tokens, positions, _, wanted = rows
        kept = torch.tensor(wanted or [0], device=self._device)
        step = Step(self.memory, self._calls, spans, [feed.slot for feed in feeds], kept)
        step.long = [self._slots[feed.slot].long for feed in feeds]
        inputs = {
            name: torch.tensor([values], device=self._device)
            for name, values in (("input_ids", tokens), ("position_ids", positions))
        }
        histories = [self._slots[feed.slot].history for feed in feeds]
        with self._vision.pictures(inputs, feeds, spans, histories) if self._vision else nullcontext(inputs) as inputs:
            for feed in () if self.rewinds else feeds:
                self._slots[feed.slot].computed = 0
                for state in () if feed.position else self.memory.states:
                    state[feed.slot] = 0
            with step.run():
                output = self._model(**inputs, logits_to_keep=kept, use_cache=False)
        logits: Tensor = output.logits[0, : len(wanted)]
        return logits

    def _record(self, feed: Feed, tiles: Sequence[tuple[int, int]]) -> None:
        history, done = self._slots[feed.slot].history, 0
        if feed.position < len(history.tokens):
            return
        for first, last in tiles:
            assert self._vision
            history.tokens += feed.tokens[done:first]
            tile, done = feed.tiles[feed.tokens[first]], last
            history.add_tile(tile, history.position(len(history.tokens)) + self._vision.encoded(tile).positions)
        history.tokens += feed.tokens[done:]
