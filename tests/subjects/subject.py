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
        assert answer == self.reference_greedy(prompt, len(answer))


def load(source, **options):
    return load_model(ModelSettings(source=str(source), slots=8, **options), Share(usable_cores(), 2**29))
