"""Continuous batching with chunked prefill. A step admits what fits, feeds the engine once, and records the tokens."""

import itertools
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import NamedTuple, cast

from inferq_shared.errors import InferqError, describe
from inferq_shared.process import log_failure
from inferq_shared.protocol.fair_share import Flow
from inferq_worker.jobs.fair_queue import FairQueue
from inferq_worker.machine.clock import awake_time
from inferq_worker.text.decoding.draft_model import DraftModel
from inferq_worker.text.decoding.drafts import AcceptanceRates, Drafter
from inferq_worker.text.decoding.scheduled import Scheduled
from inferq_worker.text.decoding.slots import Slots
from inferq_worker.text.model import Engine, Feed, Logits
from inferq_worker.text.shortlist import Shortlist

log = logging.getLogger(__name__)

# Admission reserves memory for this much of an answer. Reserving a whole context for each job that sets no
# limit would leave most slots empty; if longer answers do exhaust memory, the newest job is paused.
_RESERVED_ANSWER_TOKENS = 256
# A job waits a step for another's prefix only if that saves this many tokens.
_WORTH_WAITING_TOKENS = 8
# About the most rows of logits that a step computes for scored prompts. Each is as long as the vocabulary.
_SCORED_TOKENS_A_STEP = 128

_order = attrgetter("order")


class Prefix(NamedTuple):
    slot: int | None
    length: int


class Scheduler:
    def __init__(
        self,
        engine: Engine,
        step_tokens: int,
        draft_tokens: int = 0,
        max_drafting_jobs: float = math.inf,
        draft_model: DraftModel | None = None,
    ) -> None:
        self._engine = engine
        self._max_running = engine.slots // 2
        self._step_tokens = step_tokens
        # How much of a step's budget a scored token takes.
        self._scoring_cost = -(-step_tokens // _SCORED_TOKENS_A_STEP)
        self._slots = Slots(engine)
        self._short_context_tokens: float = getattr(engine, "short_context_tokens", math.inf)
        self._shortlist: Callable[..., list[Shortlist]] | None = getattr(engine, "shortlist", None)
        # A wrong draft has to be taken back.
        self._draft_tokens = draft_tokens if engine.rewinds else 0
        self._max_drafting_jobs = max_drafting_jobs
        self._draft_model = draft_model
        self._acceptance: defaultdict[tuple[str, bool], AcceptanceRates] = defaultdict(AcceptanceRates)
        self._arrivals = itertools.count(1)
        self._waiting: FairQueue[Scheduled] = FairQueue(self._max_running, age=_order)
        self._running: dict[int, Scheduled] = {}
        self._flows: Counter[Flow] = Counter()
        # Running sequences that wait for another to compute their prefix.
        self._following: dict[Scheduled, Prefix] = {}

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, sequence: Scheduled) -> None:
        sequence.arrival = sequence.arrival or next(self._arrivals)
        sequence.long = len(sequence.tokens) > self._short_context_tokens
        if self._draft_tokens and sequence.max_length > len(sequence.tokens) + 1:
            sequence.drafter = Drafter(sequence.tokens, self._acceptance[sequence.owner, sequence.greedy])
        self._waiting.add(sequence.flow, sequence)

    def remove(self, sequence: Scheduled) -> None:
        if sequence.slot in self._running:
            self._release(sequence)
        else:
            self._waiting.remove(sequence.flow, sequence)

    def step(self) -> list[Scheduled]:
        """Returns the sequences that gained a token or failed. Those that stopped have left the scheduler."""
        self._admit()
        feeds = self._choose()
        while sum(len(feed.tokens) for feed in feeds) > self._engine.free_tokens:
            if not self._slots.evict():
                self._pause(self._newest(self._waiting.furthest_over_share(self._flows)))
                feeds = self._choose()
        changed = self._run(feeds) if feeds else []
        for sequence, prefix in list(self._following.items()):
            if self._is_computed(prefix):
                del self._following[sequence]
                self._share(sequence, prefix)
        for sequence in changed:
            if sequence.stopped:
                self._release(sequence)
            elif not sequence.long and len(sequence.tokens) > self._short_context_tokens:
                sequence.long = True
                self._pause(sequence)
        return changed

    def _admit(self) -> None:
        while self._waiting and (sequence := self._next_to_admit()):
            prefix = self._best_prefix(sequence)
            if self._make_room(sequence, prefix):
                self._waiting.remove(sequence.flow, sequence, served=True)
                self._start(sequence, prefix)
                continue
            if not (displaced := self._waiting.displaced_by(sequence.flow, self._flows)):
                return
            self._pause(self._newest(displaced))

    def _next_to_admit(self) -> Scheduled | None:
        """A key's next prompt waits until the next step would reach it."""
        heads = self._waiting.heads(self._flows)
        return next((sequence for sequence in heads if self._unread_ahead_of(sequence) < self._step_tokens), None)

    def _unread_ahead_of(self, sequence: Scheduled) -> int:
        ahead = (s for s in self._running.values() if s.owner == sequence.owner and s.priority <= sequence.priority)
        return sum(len(s.tokens) - s.computed - 1 for s in ahead if s not in self._following)

    def _newest(self, flow: Flow) -> Scheduled:
        return max((sequence for sequence in self._running.values() if sequence.flow == flow), key=_order)

    def _best_prefix(self, sequence: Scheduled) -> Prefix:
        best = Prefix(None, 0)
        coming = []
        longest = 0
        # The last token is always computed, for its logits.
        for slot, length in self._slots.matches(sequence.scope, sequence.tokens[:-1], lambda: best.length):  # noqa: B023
            if sequence.scores:
                length = sequence.scores.shared_with(self._slots.scores.get(slot), length)
            holder = self._running.get(slot)
            computed = holder.computed if holder else self._slots.length(slot)
            longest = max(longest, length)
            if holder and computed < length and holder.priority <= sequence.priority:
                coming.append(Prefix(slot, length))
            if min(length, computed) > best.length and (computed <= length or self._engine.rewinds):
                best = Prefix(slot, min(length, computed))
        for prefix in coming:
            if prefix.length >= best.length + _WORTH_WAITING_TOKENS:
                best = prefix
        # This is the second job with a prefix that could not be reused. It saves a snapshot for the third.
        sequence.snapshots = {longest} if longest >= best.length + _WORTH_WAITING_TOKENS else set()
        return best

    def _make_room(self, sequence: Scheduled, prefix: Prefix) -> bool:
        if len(self._running) == self._max_running:
            return False
        needed = _reserved_length(sequence) - prefix.length
        for other in self._running.values():
            needed += _reserved_length(other) - self._following.get(other, Prefix(None, other.computed)).length
        while needed > self._engine.free_tokens:
            if not self._slots.evict(keep=prefix.slot):
                # A sequence on its own always fits, once the prefix that it came from is evicted too.
                return not self._running
        return True

    def _start(self, sequence: Scheduled, prefix: Prefix) -> None:
        sequence.slot = self._slots.take(sequence.scope, sequence.tokens, prefix.slot, sequence.scores)
        sequence.started_at = sequence.started_at or awake_time()
        self._running[sequence.slot] = sequence
        self._flows[sequence.flow] += 1
        if self._is_computed(prefix):
            self._share(sequence, prefix)
        else:
            self._following[sequence] = prefix
            self._running[cast(int, prefix.slot)].snapshots.add(prefix.length)

    def _is_computed(self, prefix: Prefix) -> bool:
        return prefix.slot not in self._running or self._running[prefix.slot].computed >= prefix.length

    def _share(self, sequence: Scheduled, prefix: Prefix) -> None:
        if prefix.slot is not None:
            sequence.computed = self._engine.share(prefix.slot, sequence.slot, prefix.length)
            self._slots.touch(prefix.slot)
        if sequence.scores:
            sequence.scores.start_at(sequence.computed, self._slots.scores.get(cast(int, prefix.slot)))
        if len(sequence.tokens) == sequence.prompt_tokens and not sequence.follows:
            sequence.cached_tokens = sequence.computed

    def _choose(self) -> list[Feed]:
        """A token for every sequence that is answering, and up to `step_tokens` of prompts."""
        feeds = []
        running = sorted(self._running.values(), key=_order)
        # The keys that have prompts to read share the step evenly.
        readers = {s.owner for s in running if len(s.tokens) - s.computed > 1 and s not in self._following}
        share = -(-self._step_tokens // max(1, len(readers)))
        budgets = dict.fromkeys(readers, share)
        for sequence in running:
            budget = budgets.get(sequence.owner, 0)
            if sequence.priority > running[0].priority:
                # Each of a more urgent job's tokens waits for the whole step.
                budget = min(budget, max(1, share // 4))
            unread = len(sequence.tokens) - sequence.computed
            cost = self._scoring_cost if sequence.scores else 1
            count = 1 if unread == 1 else self._chunk_length(sequence, max(0, min(unread, -(-budget // cost))))
            if count and sequence not in self._following:
                budgets[sequence.owner] = budget - (count * cost if unread > 1 else 0)
                tokens = sequence.tokens[sequence.computed : sequence.computed + count]
                draft = self._draft(sequence) if count == unread else []
                logits = count if sequence.scores else int(count == unread) + len(draft)
                details = sequence.tiles, sequence.long, sequence.prompt_tokens if sequence.seeded else None
                feeds.append(Feed(sequence.slot, sequence.computed, tokens + draft, logits, *details))
        return feeds

    def _draft(self, sequence: Scheduled) -> list[int]:
        longest = int(min(sequence.max_length - 1, math.inf if sequence.long else self._short_context_tokens))
        room = min(self._draft_tokens, longest - len(sequence.tokens))
        if not sequence.drafter or len(self._running) > self._max_drafting_jobs:
            return []
        copied = sequence.drafter.draft(room)
        # The first token does not wait for the draft model to read the prompt.
        if (
            self._draft_model
            and not copied
            and len(self._running) == 1
            and len(sequence.tokens) > sequence.prompt_tokens
        ):
            return self._draft_model.draft(sequence, room)
        return copied

    def _chunk_length(self, sequence: Scheduled, allowed: int) -> int:
        """Stop at the next snapshot, and never inside a tile."""
        start, tokens = sequence.computed, sequence.tokens
        end = start + allowed
        while start < end < len(tokens) and tokens[end] < 0 and tokens[end] == tokens[end - 1]:
            end += 1
        if not self._engine.rewinds:
            end = min([end, *(length for length in sequence.snapshots if length > start)])
        return end - start

    def _run(self, feeds: list[Feed]) -> list[Scheduled]:
        try:
            rows = self._feed(feeds)
        except Exception as error:
            if len(feeds) == 1:
                return [self._fail(self._running[feeds[0].slot], error)]
        else:
            return self._record(feeds, rows)
        # Run them one by one, so that only the job at fault fails.
        return [sequence for feed in feeds for sequence in self._run([feed])]

    def _feed(self, feeds: list[Feed]) -> Logits | list[Shortlist]:
        if not self._shortlist:
            return self._engine.feed(feeds)
        return self._shortlist(feeds, [self._running[f.slot].temperature for f in feeds for _ in range(f.logits)])

    def _record(self, feeds: list[Feed], rows: Logits | list[Shortlist]) -> list[Scheduled]:
        changed = []
        for feed in feeds:
            sequence = self._running[feed.slot]
            known = len(feed.tokens) - (0 if sequence.scores else max(0, feed.logits - 1))
            sequence.computed += known
            if not self._engine.rewinds and sequence.computed in sequence.snapshots:
                self._slots.snapshot(feed.slot, sequence.tokens[: sequence.computed])
            if feed.logits:
                changed.append(sequence)
                _advance(sequence, rows[: feed.logits], feed.tokens[known:])
                rows = rows[feed.logits :]
        return changed

    def _fail(self, sequence: Scheduled, error: Exception) -> Scheduled:
        log_failure(log, "The engine failed", error)
        # An engine that cannot compute even one token is itself broken, as after a CUDA fault, and would fail
        # every job in the queue. That error is left to end the worker, and the jobs run on the next one.
        self._engine.feed([Feed(sequence.slot, 0, [0], logits=1)])
        sequence.computed = 0
        sequence.error = InferqError(f"The engine failed: {describe(error)}", "engine_error")
        return sequence

    def _pause(self, sequence: Scheduled) -> None:
        """Send a sequence back to wait. It keeps its answer so far, and its slot becomes a cached prefix."""
        self._release(sequence)
        self._waiting.add(sequence.flow, sequence)

    def _release(self, sequence: Scheduled) -> None:
        slot = sequence.slot
        del self._running[slot]
        self._flows[sequence.flow] -= 1
        self._following.pop(sequence, None)
        self._slots.cache(slot, sequence.tokens[: sequence.computed])
        sequence.slot, sequence.computed = -1, 0
        for follower in [other for other, prefix in self._following.items() if prefix.slot == slot]:
            self._pause(follower)


def _advance(sequence: Scheduled, rows: Logits | list[Shortlist], draft: Iterable[int]) -> None:
    """Sample as if there were no draft. While the answer agrees with it, the next logits are already there."""
    try:
        if sequence.scores:
            for logits in rows:
                sequence.advance(logits)
            return
        sequence.advance(rows[0])
        for guess, logits in zip(draft, rows[1:], strict=True):
            if sequence.stopped or sequence.tokens[sequence.computed] != guess:
                break
            sequence.computed += 1
            # A grammar may have forced the token after it.
            if sequence.computed == len(sequence.tokens):
                sequence.advance(logits)
    except InferqError as error:
        sequence.error = error
    except Exception as error:
        log_failure(log, "Sampling failed", error)
        sequence.error = InferqError(f"Sampling failed: {describe(error)}", "engine_error")


def _reserved_length(sequence: Scheduled) -> int:
    return min(sequence.max_length, len(sequence.tokens) + _RESERVED_ANSWER_TOKENS)
