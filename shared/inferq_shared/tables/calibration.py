"""Corrects a model's leaning towards some labels, from its own probabilities over a whole table."""

import numpy as np
from numpy.typing import NDArray

# With fewer, the leaning cannot be told from what the rows say.
MIN_ROWS_A_LABEL = 10
_ROUNDS = 10
# Removing all of the estimated leaning overcorrects a table in which one label really is the commonest.
_STRENGTH = 0.8


def calibrated(probabilities: NDArray[np.float64]) -> NDArray[np.float64]:
    """Takes and returns [rows, labels].

    This is batch calibration, which subtracts the mean log probability, with each predicted label weighted equally
    in the mean. The plain mean would take the labels to be equally common.
    """
    scores = np.log(np.maximum(probabilities, 1e-12))
    scores -= scores.mean(axis=1, keepdims=True)
    labels = range(scores.shape[1])
    bias = np.zeros(len(labels))
    for _ in range(_ROUNDS):
        predicted = (scores - bias).argmax(axis=1)
        if len(np.unique(predicted)) == len(labels):
            bias = np.mean([scores[predicted == label].mean(axis=0) for label in labels], axis=0)
        else:
            bias = (bias + scores.mean(axis=0)) / 2
    weights: NDArray[np.float64] = np.exp(scores - _STRENGTH * bias)
    weights /= weights.sum(axis=1, keepdims=True)
    return weights
