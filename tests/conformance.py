"""What every text engine must do. A new engine joins by adding its cases to `subjects/`."""

import numpy as np

from inferq_shared.protocol.text.requests import CompletionRequest
from inferq_worker.engines.base import Feed
from inferq_worker.text.decoding.scheduler import Scheduler
from inferq_worker.text.decoding.sequence import Sequence

TEXT = (
    "The river rises in the hills and runs to the sea. On its way it passes three towns, a mill, and a ruined castle "
    "where crows nest. Boats carry grain down it in autumn, and bring salt and cloth back in the spring. "
)


def tokens_of(subject):
    return subject.model.vocabulary.encode(TEXT * 7, controls=False)[:300]


def alone(subject, tokens):
    logits = subject.engine.feed([Feed(15, 0, tokens, 1)])[0].copy()
    subject.engine.free(15)
    return logits


def logits_are_the_librarys_own(subject, tokens):
    subject.assert_close(alone(subject, tokens), subject.reference_logits(tokens))


def batched_equals_alone(subject, tokens):
    prompts = [tokens[:1], tokens[3:40], tokens[7:200], tokens[9:14], tokens[20:60]]
    expected = [[alone(subject, prompt + tokens[:extra]) for prompt in prompts] for extra in (0, 1)]
    subject.assert_close(subject.engine.feed([Feed(n, 0, p, 1) for n, p in enumerate(prompts)]), expected[0])
    subject.assert_close(
        subject.engine.feed([Feed(n, len(p), tokens[:1], 1) for n, p in enumerate(prompts)]), expected[1]
    )


def chunked_equals_whole(subject, tokens):
    for start, end in [(0, 1), (1, 140), (140, 141), (141, 290)]:
        assert len(subject.engine.feed([Feed(0, start, tokens[start:end], 0)])) == 0
    logits = subject.engine.feed([Feed(0, 290, tokens[290:], 2)]).copy()
    subject.assert_close(logits, [alone(subject, tokens[:-1]), alone(subject, tokens)])


def a_shared_prefix_equals_a_fresh_one_and_outlives_its_source(subject, tokens):
    subject.engine.feed([Feed(0, 0, tokens[:280], 1)])
    forks = [(280, 1), (280, 9), (100, 1), (100, 30), (3, 5), (280, 1)]
    prompts = [tokens[:shared] + tokens[n : n + own] for n, (shared, own) in enumerate(forks, 1)]
    starts = [subject.engine.share(0, slot, shared) for slot, (shared, _) in enumerate(forks, 1)]
    assert starts[0] == (280 if subject.shares else 0)
    assert starts[2] == (100 if subject.engine.rewinds else 0)
    subject.engine.free(0)
    expected = [alone(subject, prompt) for prompt in prompts]
    feeds = [Feed(slot, start, p[start:], 1) for slot, (start, p) in enumerate(zip(starts, prompts, strict=True), 1)]
    subject.assert_close(subject.engine.feed(feeds), expected)


def feeding_an_earlier_position_replaces_the_tail_of_that_slot_only(subject, tokens):
    subject.engine.feed([Feed(0, 0, tokens[:60], 1)])
    shared = subject.engine.share(0, 1, 60)
    logits = subject.engine.feed([Feed(0, 20, tokens[:5], 1), Feed(1, shared, tokens[shared:61], 1)]).copy()
    subject.assert_close(logits, [alone(subject, tokens[:20] + tokens[:5]), alone(subject, tokens[:61])])


def greedy_text_under_the_scheduler_is_the_librarys_own(subject, tokens):
    prompts = [tokens[:150] + tokens[5:9], tokens[:150] + tokens[20:27], tokens[11:30], tokens[:150] + tokens[5:9]]
    scheduler = Scheduler(subject.engine, step_tokens=64, draft_tokens=4)
    sequences = [Sequence(subject.model, CompletionRequest(prompt=p, temperature=0, max_tokens=16), p) for p in prompts]
    for sequence in sequences:
        scheduler.add(sequence)
    while scheduler.busy:
        scheduler.step()
    for prompt, sequence in zip(prompts, sequences, strict=True):
        answer = sequence.tokens[len(prompt) :]
        assert sequence.finish_reason
        subject.assert_greedy(prompt, answer)
    assert np.any([sequence.cached_tokens for sequence in sequences]) == subject.shares


CHECKS = [
    logits_are_the_librarys_own,
    batched_equals_alone,
    chunked_equals_whole,
    a_shared_prefix_equals_a_fresh_one_and_outlives_its_source,
    feeding_an_earlier_position_replaces_the_tail_of_that_slot_only,
    greedy_text_under_the_scheduler_is_the_librarys_own,
]


def run(check, subject):
    """It also checks that the engine gets all of its memory back."""
    free_tokens = subject.engine.free_tokens
    try:
        check(subject, tokens_of(subject))
    finally:
        for slot in range(16):
            subject.engine.free(slot)
    assert subject.engine.free_tokens == free_tokens
