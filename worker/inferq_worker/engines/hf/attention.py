"""Attention over a packed batch. It owns the KV memory, so a stock model needs no cache and no padding."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface

from inferq_worker.engines.cells import Indices
from inferq_worker.engines.hf.in_place import InPlace
from inferq_worker.engines.hf.plan import Block, Span, plan_blocks

IMPLEMENTATION = "inferq_packed"
# What models pass to an attention function that has no bearing on its result.
_IDLE_OPTIONS = {
    "dropout",
    "position_ids",
    "use_cache",
    "cache_position",
    "output_attentions",
    "output_router_logits",
    "output_hidden_states",
    "return_dict",
    "logits_to_keep",
}


class Unsupported(Exception):
    """The model needs something that packed attention does not do."""


class _Call(NamedTuple):
    parts: int
    queries: Tensor
    cells: Tensor
    mask: Tensor | None
    in_place: InPlace | None


class _Layout:
    """A plan's index tensors for one arrangement of heads.

    The query heads that share a key head become extra queries of that head, so each key is read once.
    """

    def __init__(self, blocks: list[Block], query: Tensor, memory: Tensor, window: int | None) -> None:
        _, heads, rows, _ = query.shape
        kv_heads = memory.shape[1]
        group = heads // kv_heads
        # [group, kv_heads]: the query head at each place.
        head_at = np.arange(heads).reshape(kv_heads, group).T
        self.calls = []
        targets = []
        for block in blocks:
            # [parts, queries, group, kv_heads]: rows of the step's queries, seen as [rows * heads, head size].
            index = block.rows[:, :, None, None] * heads + head_at
            targets.append(np.where(block.real[:, :, None, None], index, -1).ravel())
            queries, cells = (torch.from_numpy(array.ravel()).to(query.device) for array in (index, block.cells))
            mask = _mask(block, group, window, query)
            sparse = (
                block.rows.shape[1] == 1 < len(block.rows)
                and _mergeable(query, memory)
                and query.dtype == torch.float32
            )
            self.calls.append(
                _Call(len(block.rows), queries, cells, mask, InPlace(block, group, memory, mask) if sparse else None)
            )
        sources, present = _invert(np.concatenate(targets), rows * heads)
        # [rows * heads, most parts that any row is in]: where its results lie among the calls' outputs.
        self.sources = torch.from_numpy(sources).to(query.device)
        self.absent = torch.from_numpy(np.where(present, 0, -np.inf).astype(np.float32))


def _mergeable(query: Tensor, memory: Tensor) -> bool:
    """The kernels that give log-sum-exps are the CPU's, and take keys and values of one size."""
    return query.is_cpu and memory.shape[2] == 2 * query.shape[3]


def _mask(block: Block, group: int, window: int | None, like: Tensor) -> Tensor | None:
    keys = block.cells.shape[1]
    if block.limits.min() == keys and keys <= (window or keys):
        return None
    # One row serves all the queries of a part if they see the same keys.
    same = (block.limits == block.limits[:, :1]).all()
    limits = torch.from_numpy(block.limits[:, :1] if same else block.limits.repeat(group, axis=1)).to(like.device)
    distance = limits[:, None, :, None] - torch.arange(keys, device=like.device)
    hidden = (distance <= 0) | (distance > (window or keys))
    return like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)


def _invert(targets: Indices, count: int) -> tuple[Indices, np.ndarray]:
    """For each of `count` values, the places in `targets` that hold it, and which of those entries are in use."""
    places = np.argsort(targets, kind="stable")[np.count_nonzero(targets < 0) :]
    sizes = np.bincount(targets[places], minlength=count)
    present = np.arange(sizes.max()) < sizes[:, None]
    sources = np.zeros(present.shape, np.int64)
    sources[present] = places
    return sources, present


class KvMemory:
    """For each attention call of a forward pass, a row of keys and values for every cell."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.layers: list[Tensor] = []

    def write(self, layer: int, cells: Tensor, rows: Tensor) -> Tensor:
        if layer == len(self.layers):
            self.layers.append(rows.new_empty(self._capacity, *rows.shape[1:]))
        return self.layers[layer].index_copy_(0, cells, rows)

    @property
    def bytes_per_token(self) -> int:
        return sum(layer[0].nbytes for layer in self.layers)


class Step:
    """One forward pass's view of the KV memory."""

    def __init__(self, memory: KvMemory, spans: list[Span], device: torch.device) -> None:
        self._memory = memory
        self._spans = spans
        self._new_cells = torch.from_numpy(np.concatenate([span.cells[-span.length :] for span in spans])).to(device)
        self._longest = max(len(span.cells) for span in spans)
        self._layouts: dict[tuple[int, int, int | None], _Layout] = {}
        self._layer = 0

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        """Takes [1, heads, rows, head size] and returns [1, rows, heads, head size]."""
        _, heads, rows, size = query.shape
        kv_heads = key.shape[1]
        new = torch.cat([key[0].transpose(0, 1), value[0].transpose(0, 1)], dim=2)
        memory = self._memory.write(self._layer, self._new_cells, new)
        self._layer += 1
        layout = self._layout(query, memory, window if window and window < self._longest else None)
        merging = layout.sources.shape[1] > 1
        queries = query[0].transpose(0, 1).reshape(-1, size)
        outputs, log_sums = [], []
        for call in layout.calls:
            q = queries.index_select(0, call.queries)
            if call.in_place:
                output, log_sum = call.in_place.attend(q, memory, scale)
                outputs.append(output)
                log_sums.append(log_sum)
                continue
            q = q.view(call.parts, -1, kv_heads, size).transpose(1, 2)
            kv = memory.index_select(0, call.cells).view(call.parts, -1, *memory.shape[1:]).transpose(1, 2)
            k, v = kv[..., :size], kv[..., size:]
            if merging:
                output, log_sum = torch._scaled_dot_product_flash_attention_for_cpu(
                    q, k, v, attn_mask=call.mask, scale=scale
                )
                log_sums.append(log_sum.transpose(1, 2).reshape(-1))
            else:
                output = functional.scaled_dot_product_attention(q, k, v, call.mask, scale=scale)
            outputs.append(output.transpose(1, 2).reshape(-1, output.shape[-1]))
        results = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        if not merging:
            return results.index_select(0, layout.sources[:, 0]).view(1, rows, heads, -1)
        # Attention over all the keys is the parts' results, weighted by their shares of the softmax's sum.
        shares = (torch.cat(log_sums)[layout.sources] + layout.absent).softmax(1).to(results.dtype)
        merged = functional.embedding_bag(layout.sources, results, per_sample_weights=shares, mode="sum")
        return merged.view(1, rows, heads, -1)

    def _layout(self, query: Tensor, memory: Tensor, window: int | None) -> _Layout:
        key = (query.shape[1], memory.shape[1], window)
        if key not in self._layouts:
            share = _mergeable(query, memory)
            self._layouts[key] = _Layout(plan_blocks(self._spans, share=share, window=window), query, memory, window)
        return self._layouts[key]


def _packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packed_step: Step,
    layer_windows: list[int | None],
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if unknown := [name for name, option in options.items() if option is not None and name not in _IDLE_OPTIONS]:
        raise Unsupported(f"its attention uses {', '.join(unknown)}")
    # A window too long for the check at load to reach has to be declared both ways.
    if attention_mask is not None or (sliding_window or None) != layer_windows[module.layer_idx]:
        raise Unsupported("its attention has a mask of its own")
    return packed_step.attend(query, key, value, scaling, sliding_window), None


AttentionInterface.register(IMPLEMENTATION, _packed_attention)
