"""What kernels do to each row, and how rows are dealt to threads."""

import numpy as np

from inferq_worker.engines.kernels.compiler import inner
from inferq_worker.engines.kernels.vectors import Floats

_TASK_ROWS = 8


@inner
def tasks_for(rows: int) -> int:
    return -(-rows // _TASK_ROWS)


@inner
def rows_of(task: int, rows: int) -> range:
    return range(task * _TASK_ROWS, min(rows, (task + 1) * _TASK_ROWS))


@inner
def inverse_rms(row: Floats, epsilon: float) -> np.float32:
    squares = np.float32(0)
    for i in range(len(row)):
        squares += row[i] * row[i]
    return np.float32(1 / np.sqrt(squares / len(row) + epsilon))
