"""A model of the server's prefix cache, which says whether a call is better off waiting for another."""

import bisect
from abc import ABC, abstractmethod
from collections import Counter, deque
from itertools import accumulate

from cachetools import LRUCache

from inferq_worker.engines.server.call import Blocks, Call

_BLOCK_CHARS = 64
_BLOCK_TOKENS = _BLOCK_CHARS // 4
_MOST_BLOCKS = 4096
# A call waits for another only if that saves this much.
_WORTH_WAITING_BLOCKS = 3
# What a step of decoding costs however few answers it serves, in tokens of a prompt.
_STEP_COST_TOKENS = 12
# No slot is left idle to save a prefix shorter than this many answers.
_SHORT_PREFIX_ANSWERS = 3


def blocks_of(owner: str, prompt: str) -> Blocks:
    ends = range(_BLOCK_CHARS, min(len(prompt), _BLOCK_CHARS * _MOST_BLOCKS) + 1, _BLOCK_CHARS)
    texts = (prompt[end - _BLOCK_CHARS : end] for end in ends)
    return list(accumulate(texts, lambda before, text: hash((before, text)), initial=hash(owner)))[1:]


class _Prompts:
    """A set of prompts, as a trie of their blocks."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()

    def add(self, blocks: Blocks) -> None:
        self._counts.update(blocks)

    def remove(self, blocks: Blocks) -> None:
        self._counts.subtract(blocks)
        for block in blocks:
            if not self._counts[block]:
                del self._counts[block]

    def match(self, blocks: Blocks) -> int:
        return bisect.bisect_left(blocks, True, key=lambda block: block not in self._counts)


class PrefixCache(ABC):
    def __init__(self, slots: int) -> None:
        self._slots = slots
        # What a request would find now, and what it would find by waiting for a running one.
        self._cached, self._coming = _Prompts(), _Prompts()

    @abstractmethod
    def next_of(self, waiting: list[Call], running: int) -> Call | None:
        """Which of a flow's calls should take a free slot, if any."""

    @abstractmethod
    def start(self, call: Call, successor: Call | None) -> None: ...

    @abstractmethod
    def end(self, call: Call, answer_tokens: int | None) -> None:
        """`answer_tokens` is None if it was broken off."""

    def prompt_was_read(self, call: Call) -> None:  # noqa: B027
        """Only a leader reports this."""

    def _gain(self, call: Call) -> int:
        """The blocks that waiting would save."""
        gain = self._coming.match(call.blocks) - self._cached.match(call.blocks)
        return gain if gain >= _WORTH_WAITING_BLOCKS else 0


class SharedCache(PrefixCache):
    """As in vLLM: once one request's prompt has been read, any number can use it. Followers wait for that."""

    def __init__(self, slots: int) -> None:
        super().__init__(slots)
        self._oldest_first: deque[Blocks] = deque()

    def next_of(self, waiting: list[Call], running: int) -> Call | None:
        return next((call for call in waiting if not self._gain(call)), None)

    def start(self, call: Call, successor: Call | None) -> None:
        # The last line of a run may have followers in the next.
        follower = successor or call
        gain_before = self._gain(follower)
        self._coming.add(call.blocks)
        call.leads = self._gain(follower) > gain_before
        if not call.leads:
            self._release(call)

    def prompt_was_read(self, call: Call) -> None:
        if call.leads:
            call.leads = False
            self._release(call)

    def end(self, call: Call, answer_tokens: int | None) -> None:
        if call.leads and answer_tokens is None:
            call.leads = False
            self._coming.remove(call.blocks)
        self.prompt_was_read(call)

    def _release(self, call: Call) -> None:
        self._coming.remove(call.blocks)
        self._cached.add(call.blocks)
        self._oldest_first.append(call.blocks)
        if len(self._oldest_first) > 4 * self._slots:
            self._cached.remove(self._oldest_first.popleft())


class SlotCaches(PrefixCache):
    """As in llama-server: a prefix is found only in an idle slot. Followers wait for a slot that has theirs."""

    def __init__(self, slots: int) -> None:
        super().__init__(slots)
        # What each idle slot holds.
        self._idle: dict[int, Blocks] = {slot: [] for slot in range(slots)}
        self._answer_tokens: float | None = None
        self._reuses: LRUCache[int, int] = LRUCache(4 * slots)

    def next_of(self, waiting: list[Call], running: int) -> Call | None:
        ready = next((call for call in waiting if not call.is_line or not self._gain(call)), None)
        return ready or (waiting[0] if self._worth_another_slot(waiting[0], len(waiting), running) else None)

    def start(self, call: Call, successor: Call | None) -> None:
        """Short of a prefix, it takes the lowest slot: llama.cpp makes a pass for each run of neighbouring slots."""
        fitting = list(self._idle)
        if (length := self._cached.match(call.blocks)) >= _WORTH_WAITING_BLOCKS:
            last = call.blocks[length - 1]
            self._reuses[last] = self._reuses.get(last, 0) + 1
            fitting = [slot for slot, held in self._idle.items() if held[length - 1 : length] == [last]]
        call.slot = min(fitting, default=None)
        if call.slot is not None:
            self._cached.remove(self._idle.pop(call.slot))
        self._coming.add(call.blocks)

    def end(self, call: Call, answer_tokens: int | None) -> None:
        self._coming.remove(call.blocks)
        if call.slot is not None:
            self._cached.add(call.blocks)
            self._idle[call.slot] = call.blocks
        if answer_tokens is not None:
            self._answer_tokens = 0.8 * (self._answer_tokens or answer_tokens) + 0.2 * answer_tokens

    def _worth_another_slot(self, call: Call, waiting: int, running: int) -> bool:
        """It reads the prefix once more, and saves steps. A prefix is expected to be reused as often as it has been."""
        shared = call.blocks[self._coming.match(call.blocks) - 1]
        answer_tokens = self._answer_tokens or min(call.request.max_tokens or 64, 64)
        tokens_left = (waiting + running + self._reuses.get(shared, 0)) * answer_tokens
        steps_saved = tokens_left / max(1, running) - tokens_left / (running + 1)
        worth_tokens = max(steps_saved * _STEP_COST_TOKENS, answer_tokens * _SHORT_PREFIX_ANSWERS)
        return worth_tokens > self._gain(call) * _BLOCK_TOKENS
