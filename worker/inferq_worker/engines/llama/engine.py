"""Runs all of a step's text in one llama_decode. Slots share a prefix by sharing its cells."""

from collections.abc import Sequence

from inferq_worker.engines.base import Feed, Logits
from inferq_worker.engines.common.cells import Cells
from inferq_worker.engines.common.history import History
from inferq_worker.engines.llama.context import Context
from inferq_worker.engines.llama.sizes import Sizes
from inferq_worker.engines.llama.vision import Projector


class LlamaEngine:
    def __init__(self, context: Context, sizes: Sizes, projector: Projector | None) -> None:
        self._context = context
        self._projector = projector
        # Mirrors llama.cpp's memory, which does not say how full it is. A slot has fewer cells than tokens in its
        # history only when it could not rewind and was emptied instead: its next feed computes the history again.
        self._cells = Cells(sizes.capacity)
        self._histories = [History() for _ in range(sizes.slots)]
        self.slots = sizes.slots
        self.context_tokens = sizes.context_tokens
        self.rewinds = sizes.rewinds

    @property
    def free_tokens(self) -> int:
        return self._cells.free_count

    def feed(self, feeds: Sequence[Feed]) -> Logits:
        for feed in feeds:
            if feed.position < len(self._histories[feed.slot].tokens):
                self._rewind(feed.slot, feed.position)
        before = [self._histories[feed.slot] for feed in feeds]
        try:
            return self._context.decode([self._begin(feed) for feed in feeds])
        except Exception:
            for feed, history in zip(feeds, before, strict=True):
                self._recover(feed, history)
            raise

    def share(self, source: int, target: int, length: int) -> int:
        history, held = self._histories[source], len(self._cells.of(source))
        if length == held:
            self._context.copy(source, target)
        elif length < held and self.rewinds and not history.splits_tile(length):
            self._context.copy(source, target, history.position(length))
        else:
            return 0
        self._cells.share(source, target, length)
        self._histories[target] = history.prefix(length)
        return length

    def free(self, slot: int) -> None:
        self._empty(slot)
        self._histories[slot] = History()

    def _begin(self, feed: Feed) -> Feed:
        """Take a feed's memory and compute it as far as its last tile. Returns the rest, at the model's position."""
        slot, tokens, tiles = feed.slot, feed.tokens, feed.tiles
        history = self._histories[slot]
        if len(self._cells.of(slot)) < feed.position:
            tokens, tiles = [*history.tokens, *tokens], {**history.tiles, **tiles}
            history = self._histories[slot] = History()
        self._cells.extend(slot, len(tokens))
        start = index = 0
        while tiles and index < len(tokens):
            if tokens[index] >= 0:
                index += 1
                continue
            assert self._projector
            self._context.decode([_append(history, slot, tokens[start:index], logits=0)])
            tile, position = tiles[tokens[index]], history.position(len(history.tokens))
            history.add_tile(tile, self._projector.decode(self._context, tile, slot, position))
            start = index = index + tile.length
        return _append(history, slot, tokens[start:], feed.logits)

    def _rewind(self, slot: int, length: int) -> None:
        history = self._histories[slot] = self._histories[slot].prefix(length)
        if self.rewinds:
            self._context.remove(slot, history.position(length))
            self._cells.truncate(slot, length)
        else:
            self._empty(slot)

    def _recover(self, feed: Feed, history: History) -> None:
        """Put a slot back where a failed step found it."""
        history = self._histories[feed.slot] = history.prefix(feed.position)
        if not self.rewinds and not history.placed and self._context.end(feed.slot) == feed.position:
            # Most failures come before any computing, and then the state is as good as it was.
            self._cells.truncate(feed.slot, feed.position)
        else:
            self._rewind(feed.slot, feed.position)

    def _empty(self, slot: int) -> None:
        self._context.remove(slot)
        self._cells.truncate(slot, 0)


def _append(history: History, slot: int, tokens: Sequence[int], logits: int) -> Feed:
    feed = Feed(slot, history.position(len(history.tokens)), tokens, logits)
    history.tokens += tokens
    return feed
