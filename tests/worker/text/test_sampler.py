import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import (
    MinPLogitsWarper,
    NoRepeatNGramLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    SequenceBiasLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from inferq_shared.errors import InferqError
from inferq_shared.protocol.text.requests import TextRequest
from inferq_worker.text.decoding.penalties import Penalties
from inferq_worker.text.decoding.sampler import Sampler

LOGITS = np.random.default_rng(0).normal(0, 2, 40).astype(np.float32)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1.0, 0, 1), (0.5, 0, 1), (1.5, 5, 1), (1.0, 0, 0.8), (2.0, 10, 0.6), (1.0, 0, 0)],
)
@pytest.mark.parametrize("min_p", [0.0, 0.2])
def test_the_distribution_is_that_of_transformers(temperature, top_k, top_p, min_p):
    scores = torch.from_numpy(LOGITS)[None]
    for warper in (
        TemperatureLogitsWarper(temperature),
        TopKLogitsWarper(top_k or 40),
        TopPLogitsWarper(top_p),
        MinPLogitsWarper(min_p),
    ):
        scores = warper(None, scores)
    expected = scores.softmax(1)[0].numpy()
    sampler = Sampler(TextRequest(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, seed=-2))
    observed = np.bincount([sampler.pick(LOGITS) for _ in range(8000)], minlength=40) / 8000
    assert not observed[expected == 0].any()
    assert observed[expected > 0.002].all()
    assert np.abs(observed - expected).max() < 0.02


@pytest.mark.parametrize("temperature", [0, 1e-30, 1e-4])
def test_a_temperature_near_zero_is_greedy(temperature):
    assert Sampler(TextRequest(temperature=temperature)).pick(LOGITS) == LOGITS.argmax()


def test_broken_logits_are_an_error_and_not_an_answer():
    with pytest.raises(InferqError, match="not finite"):
        Sampler(TextRequest(temperature=0)).pick(np.array([1, np.nan], np.float32))


TOKENS = st.lists(st.integers(0, 5), min_size=3, max_size=20)


@given(TOKENS, st.integers(1, 4), st.sampled_from([0.5, 1.3]))
def test_penalties_are_those_of_transformers(tokens, size, penalty):
    request = TextRequest(no_repeat_ngram_size=size, repetition_penalty=penalty, logit_bias={"3": -2.5, "9": 4})
    penalties = Penalties(request, prompt_tokens=2)
    processors = [
        SequenceBiasLogitsProcessor({(3,): -2.5, (9,): 4.0}),
        RepetitionPenaltyLogitsProcessor(penalty),
        NoRepeatNGramLogitsProcessor(size),
    ]
    for length in range(2, len(tokens) + 1):
        expected, actual = torch.tensor(LOGITS)[None], LOGITS.copy()
        for processor in processors:
            expected = processor(torch.tensor([tokens[:length]]), expected)
        penalties.apply(actual, tokens[:length])
        np.testing.assert_allclose(actual, expected[0], rtol=1e-6)


@pytest.mark.parametrize(("decay", "counts"), [(1, [2, 1]), (0.5, [1.25, 0.5])])
def test_presence_and_frequency_count_only_the_answer(decay, counts):
    penalties = Penalties(TextRequest(presence_penalty=1, frequency_penalty=2, penalty_decay=decay), prompt_tokens=2)
    penalties.apply(logits := np.zeros(4, np.float32), [0, 1, 1, 2, 1])
    assert logits.tolist() == [0, -1 - 2 * counts[0], -1 - 2 * counts[1], 0]
