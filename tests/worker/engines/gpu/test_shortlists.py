"""An answer is the same whether the host gets whole rows of logits or their shortlists."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from inferq_shared.protocol.text.requests import CompletionRequest
from inferq_worker.engines.gpu.logits import shortlists
from inferq_worker.text.decoding.choices import Probe
from inferq_worker.text.decoding.sequence import Sequence
from inferq_worker.text.shortlist import Shortlist
from templates import Pieces

SIZE, STEPS = 20_001, 100
MODEL = SimpleNamespace(engine=SimpleNamespace(context_tokens=1000), vocabulary=Pieces())
SAMPLED = {"temperature": 0.8}
# Each with whether a model that is as sure of itself as real ones are is sampled with no whole row.
REQUESTS = [
    ({"temperature": 0}, True),
    ({"temperature": 0, "repetition_penalty": 1.3, "presence_penalty": 1}, True),
    (SAMPLED, True),
    (SAMPLED | {"top_p": 0.9}, True),
    (SAMPLED | {"min_p": 0.05}, True),
    (SAMPLED | {"top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}, True),
    (SAMPLED | {"top_k": 5000}, False),
    (SAMPLED | {"top_p": 0.9, "frequency_penalty": 0.5}, False),
    (SAMPLED | {"logit_bias": {7: 40}}, False),
    ({"temperature": 0, "presence_penalty": -2, "no_repeat_ngram_size": 1}, False),
    ({"temperature": 0, "logprobs": 2}, False),
]


def logits_of(spread):
    """In bfloat16, where many tie."""
    generator = torch.Generator().manual_seed(0)
    return (
        spread * (torch.randn(SIZE, generator=generator) + torch.randn(STEPS, SIZE, generator=generator) / 3)
    ).bfloat16()


def answer(fields, rows, grammar=None):
    request = CompletionRequest(prompt=[1], seed=3, ignore_eos=True, **fields)
    sequence = Sequence(MODEL, request, [1], grammar=grammar)
    for row in rows:
        sequence.advance(row)
    return sequence.tokens, sequence.deltas


@pytest.mark.parametrize("spread", [0.5, 2, 5])
@pytest.mark.parametrize(("fields", "stays_on_device"), REQUESTS, ids=str)
def test_the_same_tokens_are_sampled(monkeypatch, fields, stays_on_device, spread):
    logits, fetched, whole = logits_of(spread), [], Shortlist.whole
    monkeypatch.setattr(Shortlist, "whole", lambda row: fetched.append(row) or whole(row))
    assert answer(fields, shortlists(logits, [fields["temperature"]] * STEPS)) == answer(fields, logits.float().numpy())
    assert spread < 5 or (not fetched) == stays_on_device


@pytest.mark.parametrize("one_in", [2, 5000])
@pytest.mark.parametrize("fields", [{"temperature": 0}, SAMPLED, SAMPLED | {"top_k": 3}], ids=str)
def test_a_grammar_may_allow_none_of_the_shortlist(fields, one_in):
    grammar = SimpleNamespace(
        forbidden=lambda size: np.arange(size) % one_in > 0, accept=lambda _: None, forced=list, finished=False
    )
    logits = logits_of(5)
    tokens, _ = expected = answer(fields, logits.float().numpy(), grammar)
    assert answer(fields, shortlists(logits, [fields["temperature"]] * STEPS), grammar) == expected
    assert not any(token % one_in for token in tokens[1:])


def test_a_probe_reads_the_same_probabilities():
    logits, sequence = logits_of(3)[:1], Sequence(MODEL, CompletionRequest(prompt=[1]), [1])
    on_host, on_device = (Probe(sequence, [], [5, 900, SIZE]) for _ in range(2))
    on_host.advance(logits[0].float().numpy())
    on_device.advance(shortlists(logits, [on_device.temperature])[0])
    assert on_device.likeliest == on_host.likeliest
    assert on_device.log_probabilities == pytest.approx(on_host.log_probabilities)
