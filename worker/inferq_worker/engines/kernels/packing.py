"""Weights in the product kernel's layout, behind methods that take and give tensors."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from inferq_worker.engines.common.arrays import aligned
from inferq_worker.engines.kernels.microkernel import HAS_VNNI, PANEL
from inferq_worker.engines.kernels.products import STORE, Matrices, multiply
from inferq_worker.engines.kernels.quantize import quantize_weights, restore_weights
from inferq_worker.engines.kernels.vectors import LANES

NO_NORM = np.empty(0, np.float32)
# Weights are widened to float32 this many at a time, which the cache holds.
_PIECE_WEIGHTS = 2**19
_LONGEST_ROTATION = 256


class PackedWeights:
    def __init__(self, weights: Sequence[Tensor], bias: Tensor | None = None, balance: Tensor | None = None) -> None:
        """Takes matrices of [outputs, inputs], and [matrices, outputs].

        With `balance` they take 8 bits. Each input's weights are then multiplied by it, and the input is divided.
        """
        self.outputs, self.inputs = weights[0].shape
        width, panels = -(-self.inputs // LANES) * LANES, -(-self.outputs // PANEL)
        weight_type = np.int16 if balance is None else np.uint8 if HAS_VNNI else np.int8
        row_type = np.empty(0, np.int8 if weight_type == np.uint8 else np.int16)
        word_size = 4 // row_type.itemsize
        factors = np.ones(width, np.float32)
        factors[: self.inputs] = 1 if balance is None else balance.numpy()
        self.arrays = Matrices(
            aligned((len(weights), panels, width // word_size, PANEL, word_size), weight_type),
            np.empty((len(weights), panels * PANEL), np.float32),
            np.zeros((len(weights), panels * PANEL), np.float32),
            1 / factors,
            0 if balance is None else min(width & -width, _LONGEST_ROTATION),
            row_type,
        )
        if bias is not None:
            self.arrays.bias[:, : self.outputs] = bias.float().numpy()
        step = max(1, _PIECE_WEIGHTS // (PANEL * width)) * PANEL
        for index, matrix in enumerate(weights):
            for first in range(0, self.outputs, step):
                self._fill(index, first, matrix[first : first + step], factors)

    def _fill(self, matrix: int, first: int, weights: Tensor, factors: np.ndarray) -> None:
        panels, scales, *_ = self.arrays
        weights = _padded(weights.float(), len(factors), -(-len(weights) // PANEL) * PANEL)
        integers, last = np.empty(weights.shape, panels.dtype), first + len(weights)
        scales[matrix, first:last] = quantize_weights(weights.numpy(), factors, self.arrays.rotation, integers)
        word = f"i{panels.strides[3]}"
        target = torch.from_numpy(panels[matrix, first // PANEL : last // PANEL].view(word))[..., 0]
        target.copy_(torch.from_numpy(integers.view(word)).unflatten(0, (-1, PANEL)).mT)

    def multiply(self, rows: Tensor, sources: Tensor | None = None, bounds: Tensor | None = None) -> Tensor:
        """Result r is rows[sources[r]] times matrix m, for r from bounds[m] to bounds[m + 1]. One matrix needs neither."""
        order = np.arange(len(rows)) if sources is None else sources.numpy()
        edges = np.array([0, len(order)]) if bounds is None else bounds.numpy()
        out = np.empty((len(order), self.arrays.scales.shape[1]), np.float32)
        multiply(_padded(rows, len(self.arrays.factors)).numpy(), order, edges, self.arrays, NO_NORM, 0.0, STORE, out)
        return torch.from_numpy(out[:, : self.outputs]).contiguous()

    def unpack(self, outputs: Tensor) -> Tensor:
        """These rows of the first matrix."""
        panels, scales, _, factors, rotation, _ = self.arrays
        index = outputs.numpy()
        integers = panels[0, index // PANEL, :, index % PANEL].reshape(len(index), -1).astype(np.float32)
        weights = restore_weights(integers, scales[0, index], factors, rotation, panels.dtype == np.uint8)
        return torch.from_numpy(weights[:, : self.inputs])


def _padded(rows: Tensor, width: int, height: int = 0) -> Tensor:
    right, below = width - rows.shape[1], max(0, height - len(rows))
    return (functional.pad(rows, (0, right, 0, below)) if right or below else rows).contiguous()
