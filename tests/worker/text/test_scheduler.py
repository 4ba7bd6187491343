import hashlib
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferq_shared.protocol.text.requests import CompletionRequest
from inferq_worker.engines.base import TextModel
from inferq_worker.engines.common.cells import Cells
from inferq_worker.text.decoding.draft_model import DraftModel
from inferq_worker.text.decoding.scheduler import Scheduler
from inferq_worker.text.decoding.sequence import Sequence
from scripted import Vocabulary


def successor(tokens):
    """Mostly a repeat, so that drafts are tried, and are sometimes wrong."""
    digest = zlib.crc32(bytes(tokens))
    return int(tokens[-7]) if len(tokens) > 7 and digest % 10 else digest % 26 + ord("a")


class HashingEngine:
    """Its next token depends on every cell of the slot, so any mistake in sharing or eviction shows."""

    def __init__(self, capacity, running=4, rewinds=True):
        self.slots = 2 * running
        self.rewinds = rewinds
        self.context_tokens = capacity
        self.cells = Cells(capacity)
        self.memory = np.zeros(capacity, np.uint8)
        self.steps = []

    @property
    def free_tokens(self):
        return self.cells.free_count

    def feed(self, feeds):
        self.steps.append(sum(len(feed.tokens) for feed in feeds))
        rows = []
        for feed in feeds:
            self.cells.truncate(feed.slot, feed.position)
            self.cells.extend(feed.slot, len(feed.tokens))
            cells = self.cells.of(feed.slot)
            self.memory[cells[feed.position :]] = feed.tokens
            rows += [successor(self.memory[cells[: len(cells) - unseen]]) for unseen in reversed(range(feed.logits))]
        return np.eye(256, dtype=np.float32)[rows]

    def share(self, source, target, length):
        assert len(self.cells.of(source)) >= length
        if not self.rewinds and len(self.cells.of(source)) != length:
            return 0
        self.cells.share(source, target, length)
        return length

    def free(self, slot):
        self.cells.truncate(slot, 0)


def add(scheduler, engine, prompt, max_tokens, priority=0, owner=""):
    request = CompletionRequest(prompt=list(prompt), max_tokens=max_tokens, temperature=0)
    sequence = Sequence(TextModel(engine, Vocabulary(), "cpu", None), request, list(prompt), priority, owner=owner)
    scheduler.add(sequence)
    return sequence


def finish(scheduler):
    for _ in range(20_000):
        if not scheduler.busy:
            return
        scheduler.step()
    pytest.fail("the scheduler is stuck")


def expected_tokens(sequence):
    tokens = sequence.tokens[: sequence.prompt_tokens]
    while len(tokens) < sequence.max_length:
        tokens.append(successor(tokens))
    return tokens


PROMPTS = st.lists(st.sampled_from([b"A" * 30, b"B" * 12, b"C", b"D"]), min_size=1, max_size=4).map(b"".join)
ACTIONS = st.tuples(PROMPTS, st.sampled_from([1, 5, 40, 400]), st.integers(0, 2), st.integers(0, 3), st.integers(0, 30))


@given(
    st.lists(ACTIONS, max_size=14),
    st.sampled_from([130, 700, 5000]),
    st.integers(1, 6),
    st.integers(3, 64),
    st.booleans(),
)
def test_every_answer_is_right_whatever_the_arrivals_memory_and_cancellations(
    actions, capacity, slots, step_tokens, rewinds
):
    engine = HashingEngine(capacity, slots, rewinds)
    scheduler = Scheduler(engine, step_tokens, draft_tokens=4)
    sequences = []
    for prompt, max_tokens, priority, steps, cancel in actions:
        sequences.append(add(scheduler, engine, prompt, max_tokens, priority, owner="b" * (cancel % 4 == 3)))
        for _ in range(steps):
            scheduler.step()
        if cancel < len(sequences) and not sequences[cancel].ended:
            scheduler.remove(sequences.pop(cancel))
    finish(scheduler)
    assert [sequence.tokens for sequence in sequences] == [expected_tokens(sequence) for sequence in sequences]
    assert max(engine.steps, default=0) <= step_tokens + 5 * slots


def test_an_engine_that_cannot_rewind_keeps_a_prefix_that_has_come_twice():
    engine = HashingEngine(5000, rewinds=False)
    scheduler = Scheduler(engine, 64)
    sequences = []
    for question in (b"1", b"2", b"3", b"1"):
        sequences.append(add(scheduler, engine, b"S" * 100 + question * 5, 3))
        finish(scheduler)
    assert [sequence.cached_tokens for sequence in sequences] == [0, 0, 100, 100]


def test_prefixes_that_arrive_together_are_computed_once_at_every_level():
    engine = HashingEngine(5000, running=16)
    scheduler = Scheduler(engine, 64)
    prompts = [b"S" * 100 + document * 50 + question for document in (b"a", b"b") for question in (b"1", b"2", b"3")]
    sequences = [add(scheduler, engine, prompt, 1) for prompt in prompts]
    finish(scheduler)
    assert sum(engine.steps) == 100 + 2 * 50 + 6
    assert [sequence.cached_tokens for sequence in sequences] == [0, 150, 150, 100, 150, 150]


def test_drafts_save_steps_where_text_repeats_and_cost_nothing_where_it_does_not(monkeypatch):
    def steps():
        engine = HashingEngine(5000)
        scheduler = Scheduler(engine, 64, draft_tokens=8)
        sequence = add(scheduler, engine, b"a", 600)
        finish(scheduler)
        assert sequence.tokens == expected_tokens(sequence)
        return engine.steps

    assert len(steps()) < 400
    monkeypatch.setitem(globals(), "successor", lambda tokens: hashlib.md5(bytes(tokens)).digest()[0] % 8 + ord("a"))
    assert sum(steps()) < 610


def test_a_long_prompt_does_not_stop_a_running_answer():
    engine = HashingEngine(5000)
    scheduler = Scheduler(engine, 50)
    running = add(scheduler, engine, b"a", 100)
    scheduler.step()
    add(scheduler, engine, b"b" * 1000, 1)
    assert [scheduler.step() for _ in range(10)] == [[running]] * 10


def test_answers_that_outgrow_memory_take_turns_and_all_finish():
    engine = HashingEngine(1000)
    scheduler = Scheduler(engine, 50)
    sequences = [add(scheduler, engine, prompt, 800) for prompt in (b"a", b"b", b"c")]
    assert len(scheduler.step()) == 3
    finish(scheduler)
    assert [sequence.tokens for sequence in sequences] == [expected_tokens(sequence) for sequence in sequences]


def test_an_engine_that_fails_on_anything_is_not_blamed_on_the_job():
    engine = HashingEngine(100)
    engine.memory = None
    scheduler = Scheduler(engine, 50)
    sequence = add(scheduler, engine, b"a", 5)
    with pytest.raises(TypeError):
        scheduler.step()
    assert not sequence.ended


@pytest.mark.parametrize(("priority", "theirs"), [(5, 8), (10, 2)])
def test_a_second_key_gets_half_the_slots_at_the_same_priority_and_an_eighth_at_a_lower_one(priority, theirs):
    engine = HashingEngine(50_000, running=16)
    scheduler = Scheduler(engine, 64)
    for owner, level in [("first", 5), ("second", priority)]:
        for n in range(40):
            add(scheduler, engine, [n], 500, level, owner)
        stepped = [scheduler.step() for _ in range(5)][-1]
    assert (len(stepped), sum(sequence.owner == "second" for sequence in stepped)) == (16, theirs)


def test_one_keys_long_prompts_do_not_keep_anothers_from_being_read():
    engine = HashingEngine(50_000)
    scheduler = Scheduler(engine, 50)
    for letter in b"abc":
        add(scheduler, engine, [letter] * 5000, 1, owner="first")
    scheduler.step()
    theirs = add(scheduler, engine, b"d" * 50, 1, owner="second")
    assert [scheduler.step() for _ in range(2)] == [[], [theirs]]


def test_keys_take_turns_at_a_single_slot():
    engine = HashingEngine(5000, running=1)
    scheduler = Scheduler(engine, 50)
    for owner in "aaabbb":
        add(scheduler, engine, b"x", 1, owner=owner)
    assert "".join(scheduler.step()[0].owner for _ in range(6)) == "ababab"


class NoisyEngine(HashingEngine):
    """Its logits are spread over the letters, and never repeat."""

    def __init__(self, noise=0.0):
        super().__init__(300)
        self.noise = noise

    def feed(self, feeds):
        super().feed(feeds)
        held = [self.memory[self.cells.of(feed.slot)] for feed in feeds]
        pasts = [own[: len(own) - n] for own, f in zip(held, feeds, strict=True) for n in reversed(range(f.logits))]
        rows = np.full((len(pasts), 256), -50, np.float32)
        for row, past in zip(rows, pasts, strict=True):
            exact, error = np.random.default_rng(zlib.crc32(past)).standard_normal((2, 26))
            row[97:123] = 2 * exact + self.noise * error
        return rows


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(("noise", "most_steps"), [(0, 24), (0.5, 45), (np.nan, 67)])
def test_a_draft_model_saves_steps_and_changes_no_answer(temperature, noise, most_steps):
    def run(draft_model):
        engine = NoisyEngine()
        scheduler = Scheduler(engine, 16, draft_tokens=8, draft_model=draft_model)
        request = CompletionRequest(prompt="a", temperature=temperature, seed=3, max_tokens=64)
        scheduler.add(sequence := Sequence(TextModel(engine, Vocabulary(), "cpu", None), request, list(range(50))))
        while scheduler.busy:
            scheduler.step()
        return sequence.tokens, len(engine.steps)

    (expected, steps), (actual, fewer_steps) = run(None), run(DraftModel(NoisyEngine(noise), 256, 16))
    assert (actual, steps) == (expected, 67)
    assert fewer_steps <= most_steps
