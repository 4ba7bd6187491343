import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from inferq_shared.errors import InferqError
from inferq_shared.requests import TextRequest
from inferq_worker.text.sampler import Sampler

LOGITS = np.random.default_rng(0).normal(0, 2, 40).astype(np.float32)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1.0, 0, 1), (0.5, 0, 1), (1.5, 5, 1), (1.0, 0, 0.8), (2.0, 10, 0.6), (1.0, 0, 0)],
)
def test_the_distribution_is_that_of_transformers(temperature, top_k, top_p):
    scores = torch.from_numpy(LOGITS)[None]
    for warper in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 40), TopPLogitsWarper(top_p)):
        scores = warper(None, scores)
    expected = scores.softmax(1)[0].numpy()
    sampler = Sampler(TextRequest(temperature=temperature, top_k=top_k, top_p=top_p, seed=-1))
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
