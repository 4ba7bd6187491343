"""Attention by torch's own operator, for any device and number type. Parts of like shape are padded into one call."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from inferq_worker.engines.common.cells import Indices
from inferq_worker.engines.common.spans import Mask, Part, Span, own_parts

# Costs, in units of one query's score for one key.
_CALL_COST = 4000
_KEY_READ_COST = 8
# Bounds a block's copy of the keys and values, and its mask.
_MAX_BLOCK_KEYS = 8192


class Scoring(NamedTuple):
    scale: float
    # The scores' soft cap, or 0.
    cap: float = 0.0
    # For each head, a score that takes part in the softmax and has no value.
    sinks: Tensor | None = None


class _Block(NamedTuple):
    parts: int
    queries: Tensor
    cells: Tensor
    mask: Tensor | None


class Blocks:
    """The query heads that share a key head become extra queries of that head, so each key is read once."""

    def __init__(self, spans: list[Span], query: Tensor, key_heads: int, mask: Mask) -> None:
        rows, heads, _ = query.shape
        group = heads // key_heads
        # [group, key_heads]: the query head at each place.
        head_at = np.arange(heads).reshape(key_heads, group).T
        self._blocks = []
        for parts in _group(own_parts(spans, mask)):
            block_rows, cells, starts, ends = map(_pad, zip(*parts, strict=True))
            # [parts, queries, group, key_heads]: rows of the step's queries, seen as [rows * heads, head size].
            index = block_rows[:, :, None, None] * heads + head_at
            queries, keys = (torch.from_numpy(array.ravel()).to(query.device) for array in (index, cells))
            self._blocks.append(_Block(len(parts), queries, keys, _mask(starts, ends, cells.shape[1], group, query)))
        # Where each query's result lies among the blocks' outputs. Padding repeats a query, and so its result.
        order = torch.cat([block.queries for block in self._blocks])
        self._sources = order.new_empty(rows * heads).scatter_(0, order, torch.arange(len(order), device=order.device))

    def attend(self, query: Tensor, memory: Tensor, scoring: Scoring) -> Tensor:
        rows, heads, size = query.shape
        queries = query.reshape(-1, size)
        outputs = []
        for block in self._blocks:
            q = queries.index_select(0, block.queries).view(block.parts, -1, memory.shape[1], size).transpose(1, 2)
            kv = memory.index_select(0, block.cells).to(query.dtype).unflatten(0, (block.parts, -1)).transpose(1, 2)
            output = _attend(q, kv[..., :size], kv[..., size:], block.mask, scoring)
            outputs.append(output.transpose(1, 2).reshape(-1, output.shape[-1]))
        return torch.cat(outputs).index_select(0, self._sources).view(rows, heads, -1)


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scoring: Scoring) -> Tensor:
    if not scoring.cap and scoring.sinks is None:
        return functional.scaled_dot_product_attention(query, key, value, mask, scale=scoring.scale)
    scores = (query @ key.mT).float() * scoring.scale
    if scoring.cap:
        scores = (scores / scoring.cap).tanh() * scoring.cap
    if mask is not None:
        scores += mask
    totals = scores.logsumexp(3, keepdim=True)
    if scoring.sinks is not None:
        sinks = scoring.sinks.view(key.shape[1], -1)
        totals = totals.logaddexp(sinks.repeat(1, query.shape[2] // sinks.shape[1])[..., None].float())
    return (scores - totals).exp().to(value.dtype) @ value


def _mask(starts: Indices, ends: Indices, keys: int, group: int, like: Tensor) -> Tensor | None:
    if ends.min() == keys and not starts.any():
        return None
    # One row serves all the queries of a part if they see the same keys.
    limits = np.stack([starts, ends])
    limits = limits[..., :1] if (limits == limits[..., :1]).all() else limits.repeat(group, axis=2)
    first, last = torch.from_numpy(limits).to(like.device)[:, :, None, :, None]
    places = torch.arange(keys, device=like.device)
    hidden = (places < first) | (places >= last)
    return like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)


def _group(parts: list[Part]) -> Iterator[list[Part]]:
    """Fill a block while its padding costs less than another call would."""
    group: list[Part] = []
    queries = keys = useful = 0
    for part in sorted(parts, key=lambda part: (len(part.rows).bit_length(), len(part.cells)), reverse=True):
        cost = _cost(len(part.rows), len(part.cells))
        queries, keys = max(queries, len(part.rows)), max(keys, len(part.cells))
        size = len(group) + 1
        if group and (size * _cost(queries, keys) - useful - cost > _CALL_COST or size * keys > _MAX_BLOCK_KEYS):
            yield group
            group, queries, keys, useful = [], len(part.rows), len(part.cells), 0
        group.append(part)
        useful += cost
    yield group


def _cost(queries: int, keys: int) -> int:
    return keys * (queries + _KEY_READ_COST)


def _pad(arrays: tuple[Indices, ...]) -> Indices:
    """Padding repeats the last entry. An unwritten cell would not do, since it could hold NaN."""
    table = np.empty((len(arrays), max(map(len, arrays))), np.int64)
    for line, array in zip(table, arrays, strict=True):
        line[: len(array)], line[len(array) :] = array, array[-1]
    return table
