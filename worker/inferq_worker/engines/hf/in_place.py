"""Attention for parts of one query, which reads keys and values where they lie instead of copying them first."""

import warnings

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from inferq_worker.engines.hf.plan import Block

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


class InPlace:
    def __init__(self, block: Block, group: int, memory: Tensor, mask: Tensor | None) -> None:
        capacity, kv_heads, _ = memory.shape
        parts, keys = block.cells.shape
        # Seen as rows of one head's size, the memory alternates a key and its value.
        key_rows = 2 * (block.cells[:, None, None, :] * kv_heads + np.arange(kv_heads)[:, None])
        columns = torch.from_numpy(np.broadcast_to(key_rows, (parts, group, kv_heads, keys)).flatten())
        starts = torch.arange(0, len(columns) + 1, keys)
        # The product is added to the pattern's values, so they carry the mask.
        bias = torch.zeros(()) if mask is None else mask
        values = bias.expand(parts, group, kv_heads, keys).flatten()
        size = (len(starts) - 1, 2 * capacity * kv_heads)
        self._pattern = torch.sparse_csr_tensor(starts, columns, values.contiguous(), size, check_invariants=False)
        self._value_rows = (columns + 1).view(-1, keys)

    def attend(self, queries: Tensor, memory: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
        """Returns the outputs, and the log-sum-exps of the scores."""
        rows = memory.view(-1, queries.shape[1])
        scale = queries.shape[1] ** -0.5 if scale is None else scale
        scores = torch.sparse.sampled_addmm(self._pattern, queries, rows.t(), alpha=scale).values()
        scores = scores.view(self._value_rows.shape)
        shares = scores.softmax(1)
        output = functional.embedding_bag(self._value_rows, rows, per_sample_weights=shares, mode="sum")
        return output, scores.amax(1) - shares.amax(1).log()
