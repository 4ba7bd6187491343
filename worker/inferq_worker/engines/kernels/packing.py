"""Weights in the product kernel's layout, behind functions that take and give tensors."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from inferq_worker.engines.kernels import exact
from inferq_worker.engines.kernels.microkernel import HAS_VNNI, PANEL
from inferq_worker.engines.kernels.products import STORE, Matrices, multiply
from inferq_worker.engines.kernels.quantize import Integers, quantize_weights, restore_weights
from inferq_worker.engines.kernels.vectors import LANES, Floats

# What the layout depends on, of the processor.
FORMAT = PANEL, HAS_VNNI
_NO_NORM = np.empty(0, np.float32)
# Weights are widened to float32 about this many at a time.
_PIECE_WEIGHTS = 2**20
_LONGEST_ROTATION = 256


class PackedWeights(NamedTuple):
    arrays: Matrices
    outputs: int
    inputs: int

    def multiply(self, rows: Tensor, sources: Tensor | None = None, bounds: Tensor | None = None) -> Tensor:
        """As the kernel does. One matrix needs no `sources` or `bounds`."""
        if (rows.shape[1], rows.dtype) != (self.inputs, torch.float32):
            raise RuntimeError(f"The matrix takes {self.inputs} float32 numbers, not {rows.shape[1]} of {rows.dtype}.")
        order = np.arange(len(rows)) if sources is None else sources.numpy()
        edges = np.array([0, len(order)]) if bounds is None else bounds.numpy()
        out = np.empty((len(order), self.arrays.scales.shape[1]), np.float32)
        padded, terms = _padded(rows, len(self.arrays.factors)), 1 + exact.get()
        multiply(padded, order, edges, self.arrays, _NO_NORM, 0.0, terms, STORE, out)
        return torch.from_numpy(np.ascontiguousarray(out[:, : self.outputs]))

    def unpack(self, outputs: Tensor) -> Tensor:
        """These rows of the first matrix."""
        panels, scales, _, factors, rotation, _ = self.arrays
        index = outputs.long().contiguous().numpy()
        if len(index) and not 0 <= index.min() <= index.max() < self.outputs:
            raise IndexError(f"The matrix has {self.outputs} rows.")
        return torch.from_numpy(restore_weights(panels[0], scales[0], index, factors, rotation)[:, : self.inputs])

    def pieces(self) -> Iterator[Tensor]:
        return map(self.unpack, torch.arange(self.outputs).split(_piece_rows(self.inputs)))

    def to_int8(self, balance: Tensor) -> "PackedWeights":
        """Each input's weights are multiplied by its `balance`, and the input is divided by it."""
        return _pack([self.pieces()], self.outputs, self.inputs, self.arrays.bias[:, : self.outputs], balance)

    def save(self, file: IO[bytes]) -> None:
        arrays = [torch.from_numpy(part) if isinstance(part, np.ndarray) else part for part in self.arrays]
        torch.save([arrays, self.outputs, self.inputs], file)

    @classmethod
    def mapped(cls, path: Path) -> Self:
        arrays, outputs, inputs = torch.load(path, mmap=True, weights_only=True)
        matrices = Matrices._make(part.numpy() if isinstance(part, Tensor) else part for part in arrays)
        return cls(matrices, outputs, inputs)


def pack(matrices: Sequence[Tensor], bias: Tensor | None = None) -> PackedWeights:
    """In 16 bits. Takes matrices of [outputs, inputs], and [matrices, outputs]."""
    outputs, inputs = matrices[0].shape
    pieces = [iter(matrix.split(_piece_rows(inputs))) for matrix in matrices]
    return _pack(pieces, outputs, inputs, 0 if bias is None else bias.float().numpy(), None)


def _pack(
    matrices: list[Iterator[Tensor]], outputs: int, inputs: int, bias: Floats | float, balance: Tensor | None
) -> PackedWeights:
    width, height = -(-inputs // LANES) * LANES, -(-outputs // PANEL) * PANEL
    weight_type = torch.int16 if balance is None else torch.uint8 if HAS_VNNI else torch.int8
    row_type: Integers = np.empty(0, np.int8 if weight_type == torch.uint8 else np.int16)
    word_size, rotation = 4 // row_type.itemsize, 0 if balance is None else min(width & -width, _LONGEST_ROTATION)
    # torch, unlike numpy, starts an array on a cache line.
    panels = torch.empty(
        len(matrices), height // PANEL, width // word_size, PANEL, word_size, dtype=weight_type
    ).numpy()
    scales, biases = (np.zeros((len(matrices), height), np.float32) for _ in range(2))
    factors = np.ones(width, np.float32)
    factors[:inputs], biases[:, :outputs] = 1 if balance is None else balance.numpy(), bias
    for index, pieces in enumerate(matrices):
        for first, piece in zip(range(0, outputs, _piece_rows(inputs)), pieces, strict=True):
            weights = _padded(piece.float(), width, -(-len(piece) // PANEL) * PANEL)
            last = first + len(weights)
            target = panels[index, first // PANEL : last // PANEL]
            words = target.view(f"i{target.strides[2]}")[..., 0]
            scales[index, first:last] = quantize_weights(weights, factors, rotation, target, words)
    return PackedWeights(Matrices(panels, scales, biases, np.reciprocal(factors), rotation, row_type), outputs, inputs)


def _piece_rows(inputs: int) -> int:
    return max(1, _PIECE_WEIGHTS // (PANEL * inputs)) * PANEL


def _padded(rows: Tensor, width: int, height: int = 0) -> Floats:
    right, below = width - rows.shape[1], max(0, height - len(rows))
    return (functional.pad(rows, (0, right, 0, below)) if right or below else rows).contiguous().numpy()
