"""A loaded model for the conformance suite, with its library's own answers."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from inferq_shared.settings import ModelSettings
from inferq_worker.engines.base import TextModel
from inferq_worker.engines.loading import load_model
from inferq_worker.machine.cpus import usable_cores
from inferq_worker.machine.placement import Share


@dataclass
class Subject:
    model: TextModel
    reference_logits: Callable
    reference_greedy: Callable
    shares: bool = True
    tolerance: float = 1e-4

    @property
    def engine(self):
        return self.model.engine

    def assert_close(self, actual, expected):
        errors = np.linalg.norm(actual - np.array(expected), axis=-1) / np.linalg.norm(expected, axis=-1)
        assert errors.max() < self.tolerance

    def assert_greedy(self, prompt, answer):
        """It may part from the library's answer only at a tie, to within the rounding that `tolerance` allows."""
        expected = self.reference_greedy(prompt, len(answer))
        if answer != expected:
            place = next(n for n, token in enumerate(answer) if token != expected[n])
            row = self.reference_logits(prompt + answer[:place])
            assert row.max() - row[answer[place]] <= 2 * self.tolerance * np.sqrt(np.mean(row**2))


def held_exactly(weight):
    """On a grid that packing keeps as it is, so that a fault shows against float32's own noise."""
    step = 2.0 ** (weight.abs().max().clamp(min=1e-6).log2().ceil().item() - 10)
    return (weight.float() / step).round() * step if weight.ndim > 1 else weight


def in_type(model, dtype):
    for weight in model.parameters():
        weight.data = held_exactly(weight.data)
    return model.to(dtype)


def load(source, **options):
    return load_model(ModelSettings(source=str(source), slots=8, **options), Share(usable_cores(), 2**29))
