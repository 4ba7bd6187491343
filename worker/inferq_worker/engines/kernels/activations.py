"""Activations that torch computes slowly on a CPU."""

import numpy as np

from inferq_worker.engines.kernels.compiler import kernel, parallel
from inferq_worker.engines.kernels.rows import rows_of, tasks_for
from inferq_worker.engines.kernels.vectors import LANES, Floats, full, load, sigmoid, store


@kernel
def gelu_tanh(rows: Floats) -> Floats:
    """Rows are whole registers."""
    out = np.empty_like(rows)
    _gelu_tanh(tasks_for(len(rows)), (rows, out))
    return out


@parallel
def _gelu_tanh(task: int, rows: Floats, out: Floats) -> None:
    for row in rows_of(task, len(rows)):
        for i in range(row * rows.shape[1], (row + 1) * rows.shape[1], LANES):
            x = load(rows, i)
            # (1 + tanh(u)) / 2 is sigmoid(2u).
            store(out, i, x * sigmoid(x * (full(1) + x * x * full(0.044715)) * full(np.sqrt(8 / np.pi))))
