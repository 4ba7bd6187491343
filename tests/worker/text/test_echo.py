"""A prompt's own log probabilities, whatever shares its prefix."""

import zlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from in_process import InProcess
from inferq_shared.errors import InferqError
from inferq_worker.engines.gpu import logits as on_device
from scripted import END, TOKENS, TURN, Vocabulary


def logits_after(tokens):
    return np.random.default_rng(zlib.crc32(np.array(tokens).tobytes())).normal(0, 3, len(TOKENS)).astype(np.float32)


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits)


class NoisyEngine:
    """Each row of logits depends on all that the slot holds, so a score from the wrong prefix shows."""

    def __init__(self, context_tokens=2000, running=4, rewinds=True):
        self.slots, self.context_tokens, self.rewinds = 2 * running, context_tokens, rewinds
        self.held, self.fed, self.rows = {}, 0, []

    @property
    def free_tokens(self):
        return self.context_tokens - sum(map(len, self.held.values()))

    def feed(self, feeds):
        rows = []
        for feed in feeds:
            held = self.held.setdefault(feed.slot, [])
            held[feed.position :] = feed.tokens
            self.fed += len(feed.tokens)
            rows += [logits_after(held[: len(held) - unseen]) for unseen in reversed(range(feed.logits))]
        self.rows.append(len(rows))
        return np.array(rows)

    def share(self, source, target, length):
        if (not self.rewinds and len(self.held[source]) != length) or length > self.free_tokens:
            return 0
        self.held[target] = self.held[source][:length]
        return length

    def free(self, slot):
        self.held.pop(slot, None)


def scoring(prompt, **fields):
    return {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 0, **fields}


def assert_scored(choice, prompt, alternatives):
    rows = [log_softmax(logits_after(prompt[:n])) for n in range(1, len(prompt))]
    first, *reported = choice["prompt_logprobs"]
    assert first is None
    for token, row, entries in zip(prompt[1:], rows, reported, strict=True):
        ranked = np.argsort(-row).tolist()
        assert list(entries) == [str(t) for t in dict.fromkeys([token, *ranked[:alternatives]])]
        for other, entry in entries.items():
            assert entry["rank"] == ranked.index(int(other)) + 1
            assert abs(entry["logprob"] - row[int(other)]) < 1e-4


PROMPTS = st.lists(st.sampled_from([b"A" * 20, b"B" * 9, b"C", b"D"]), min_size=1, max_size=4).map(b"".join).map(list)
JOBS = st.tuples(PROMPTS, st.sampled_from([None, 0, 1, 3]), st.integers(0, 3), st.integers(0, 2), st.integers(0, 3))


@settings(max_examples=60)
@given(st.lists(JOBS, max_size=8), st.sampled_from([90, 2000]), st.integers(1, 4), st.integers(3, 40), st.booleans())
def test_scores_are_right_whatever_the_arrivals_priorities_and_memory(jobs, capacity, running, step_tokens, rewinds):
    model = InProcess(NoisyEngine(capacity, running, rewinds), step_tokens=step_tokens)
    attempts = []
    for prompt, alternatives, max_tokens, priority, steps in jobs:
        body = {"prompt": prompt, "prompt_logprobs": alternatives, "max_tokens": max_tokens, "echo": True}
        attempts.append(model.submit(body, priority=priority))
        for _ in range(steps):
            model.step()
    for attempt, (prompt, alternatives, *_) in zip(attempts, jobs, strict=True):
        (choice,) = model.result(attempt)["choices"]
        assert choice["text"].startswith(bytes(prompt).decode())
        if alternatives is not None:
            assert_scored(choice, prompt, alternatives)


@pytest.mark.parametrize("rewinds", [True, False])
def test_a_prefix_that_prompts_share_is_scored_once(rewinds):
    model = InProcess(engine := NoisyEngine(rewinds=rewinds))
    usage = model.run(scoring(["S" * 100 + ending for ending in ("ab", "cd", "ef")]))["usage"]
    # The last shared token is read again, for its logits.
    assert engine.fed == 101 + 2 + 2
    assert (usage["prompt_tokens_details"]["cached_tokens"], usage["completion_tokens"]) == (2 * 99, 0)


def test_an_answer_starts_from_its_scored_prompt_which_does_not_count_as_cached():
    model = InProcess(engine := NoisyEngine())
    usage = model.run(scoring("S" * 100, max_tokens=1))["usage"]
    assert (engine.fed, usage["prompt_tokens_details"]["cached_tokens"]) == (100, 0)


def test_another_keys_scores_are_not_shared():
    model = InProcess(engine := NoisyEngine())
    for owner in "ab":
        model.run(scoring("S" * 101), owner=owner)
    assert engine.fed == 200


def test_a_step_holds_few_rows_of_logits_however_long_the_prompts():
    model = InProcess(engine := NoisyEngine(5000), step_tokens=2048)
    model.run(scoring(["a" * 700, "b" * 700]))
    assert (max(engine.rows), sum(engine.rows)) == (128, 2 * 699)


@pytest.mark.parametrize("listed", [5, 1024])
def test_shortlists_give_the_same_scores_as_whole_rows(monkeypatch, listed):
    monkeypatch.setattr(on_device, "_SAMPLED_TOKENS", listed)
    engine, prompt = NoisyEngine(), list(range(40, 240))
    engine.shortlist = lambda feeds, heat: on_device.shortlists(torch.from_numpy(engine.feed(feeds)), heat)
    assert_scored(InProcess(engine).choice({"prompt": prompt, "prompt_logprobs": 3, "max_tokens": 0}), prompt, 3)


def test_an_echo_has_a_log_probability_for_the_new_token_even_if_it_ends_the_answer():
    choice = InProcess(NoisyEngine()).choice(scoring("abc", max_tokens=1, logit_bias={END: 100}))
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("abc", ["a", "b", "c", "<|end|>"])


def test_offsets_point_into_the_text_past_a_bos_and_split_characters():
    vocabulary = Vocabulary()
    vocabulary.start_token = TURN
    body = scoring("aéb", max_tokens=2, logit_bias={ord("z"): 100})
    choice = InProcess(NoisyEngine(), vocabulary).choice(body)
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("aébzz", [0, 0, 1, 1, 2, 3, 4])


def test_a_part_of_a_character_does_not_hide_a_likelier_one():
    prompt = list(range(128, 256))
    tops = InProcess(NoisyEngine()).choice(scoring(prompt))["logprobs"]["top_logprobs"][1:]
    expected = [log_softmax(logits_after(prompt[:n])).max() for n in range(1, len(prompt))]
    assert [max(top.values()) for top in tops] == pytest.approx(expected, abs=1e-4)


def test_a_prompt_to_score_may_have_one_token_or_fill_the_context():
    model = InProcess(NoisyEngine(50))
    short, full = model.run(scoring(["a", "b" * 50]))["choices"]
    assert (short["logprobs"]["token_logprobs"], len(full["logprobs"]["tokens"])) == ([None], 50)
    with pytest.raises(InferqError, match="too long"):
        model.run(scoring("b" * 50, max_tokens=1))


def test_scores_too_large_for_a_result_are_refused_before_any_is_computed():
    with pytest.raises(InferqError, match="larger than 16 MB"):
        InProcess(NoisyEngine()).submit(scoring(["a" * 1000] * 20, logprobs=20))


def test_an_attempt_that_takes_an_answer_over_does_not_echo_again():
    body = scoring("abc", max_tokens=4, logit_bias={ord("z"): 100})
    whole = (first := InProcess(NoisyEngine())).choice(body)
    assert InProcess(NoisyEngine()).choice(body, earlier=first.published[:2]) == whole
