"""Paged attention in Triton. It reads keys and values where they lie in the KV cache.

One kernel computes each entry's attention and its log-sum-exp, and a second merges each row's entries.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from inferq_worker.engines.gpu.plan import TASK_ENTRIES, PagedPlan

# Query heads of one key head that a task takes together, so that they read its keys once.
_MOST_HEADS = 4
# A block of keys and values takes this much shared memory, for each of the pipeline's two stages.
_BLOCK_BYTES = 2**14
# tl.dot takes no smaller side.
_LEAST_SIDE = 16
# Stands for minus infinity, whose difference from itself is NaN.
_HIDDEN = tl.constexpr(-1e30)


def attend(query: Tensor, memory: Tensor, scale: float, cap: float, sinks: Tensor | None, plan: PagedPlan) -> Tensor:
    """Takes and returns [rows, heads, head size]. `memory` is [cells, key heads, a key and then a value]."""
    (rows, heads, size), (_, key_heads, width) = query.shape, memory.shape
    group, value_size = heads // key_heads, width - size
    together = min(triton.next_power_of_2(group), _MOST_HEADS)
    key_side, value_side = (max(_LEAST_SIDE, triton.next_power_of_2(n)) for n in (size, value_size))
    block = _BLOCK_BYTES // (max(key_side, value_side) * memory.element_size())
    partial = query.new_empty(len(plan.entries), heads, value_size, dtype=torch.float32)
    totals = query.new_empty(len(plan.entries), heads, dtype=torch.float32)
    output = query.new_empty(rows, heads, value_size)
    _attend_entries[len(plan.tasks), key_heads, triton.cdiv(group, together)](
        *(query.contiguous(), memory, plan.cells, plan.tasks, plan.entries, partial, totals, scale),
        *(cap, key_heads, group, size, value_size, key_side, value_side, TASK_ENTRIES, together),
        block_keys=min(64, max(_LEAST_SIDE, block)),
        # In float32, Triton would otherwise round to TF32.
        precision="ieee" if query.dtype == torch.float32 else None,
        num_stages=2,
    )
    _merge_entries[rows, heads](
        partial, totals, plan.by_row, plan.row_ranges, sinks, output, heads, value_size, value_side
    )
    return output


@triton.jit
def _attend_entries(
    query: tl.tensor,
    memory: tl.tensor,
    cells: tl.tensor,
    tasks: tl.tensor,
    entries: tl.tensor,
    partial: tl.tensor,
    totals: tl.tensor,
    scale: tl.tensor,
    cap: tl.constexpr,
    key_heads: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    value_size: tl.constexpr,
    key_side: tl.constexpr,
    value_side: tl.constexpr,
    task_entries: tl.constexpr,
    together: tl.constexpr,
    block_keys: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    task, key_head = tasks + 4 * tl.program_id(0), tl.program_id(1)
    lanes = tl.arange(0, task_entries * together)
    member = tl.program_id(2) * together + lanes % together
    used = (lanes // together < tl.load(task + 1)) & (member < group)
    entry, head = (tl.load(task) + lanes // together).to(tl.int64), key_head * group + member
    row = tl.load(entries + 3 * entry, used, 0).to(tl.int64)
    start, end = tl.load(entries + 3 * entry + 1, used, 0), tl.load(entries + 3 * entry + 2, used, 0)
    key_dims, value_dims = tl.arange(0, key_side)[None, :], tl.arange(0, value_side)[None, :]
    queries = tl.load(
        query + (row * key_heads * group + head)[:, None] * size + key_dims, used[:, None] & (key_dims < size), 0.0
    )
    # Online softmax: the running maximum, the denominator and the weighted values.
    top = tl.full([task_entries * together], _HIDDEN, tl.float32)
    total = tl.zeros([task_entries * together], tl.float32)
    weighted = tl.zeros([task_entries * together, value_side], tl.float32)
    last_key = tl.load(task + 3)
    for first_key in range(tl.load(task + 2), last_key, block_keys):
        places = first_key + tl.arange(0, block_keys)
        present = places < last_key
        cell = tl.load(cells + places, present, 0).to(tl.int64)
        stored = memory + (cell * key_heads + key_head)[:, None] * (size + value_size)
        keys = tl.load(stored + key_dims, present[:, None] & (key_dims < size), 0.0)
        values = tl.load(stored + size + value_dims, present[:, None] & (value_dims < value_size), 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision=precision) * scale
        if cap > 0:
            scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)
        seen = present[None, :] & (places[None, :] >= start[:, None]) & (places[None, :] < end[:, None])
        scores = tl.where(seen, scores, _HIDDEN)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.where(seen, tl.exp(scores - new_top[:, None]), 0.0), tl.exp(top - new_top)
        weighted = weighted * fade[:, None] + tl.dot(weights.to(values.dtype), values, input_precision=precision)
        total = total * fade + tl.sum(weights, 1)
        top = new_top
    # An entry that saw no key keeps the lowest total, and so no weight.
    total = tl.where(total > 0, total, 1.0)
    place = entry * key_heads * group + head
    tl.store(totals + place, top + tl.log(total), used)
    tl.store(
        partial + place[:, None] * value_size + value_dims,
        weighted / total[:, None],
        used[:, None] & (value_dims < value_size),
    )


@triton.jit
def _merge_entries(
    partial: tl.tensor,
    totals: tl.tensor,
    by_row: tl.tensor,
    row_ranges: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    heads: tl.constexpr,
    value_size: tl.constexpr,
    value_side: tl.constexpr,
) -> None:
    row, head, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, value_side)
    # A sink is an entry with no value. Without one, this entry fades to nothing.
    top = tl.full([value_side], _HIDDEN, tl.float32)
    if sinks is not None:
        top = tl.maximum(top, tl.load(sinks + head).to(tl.float32))
    total, weighted = tl.full([value_side], 1.0, tl.float32), tl.zeros([value_side], tl.float32)
    for index in range(tl.load(row_ranges + 2 * row), tl.load(row_ranges + 2 * row + 1)):
        place = tl.load(by_row + index).to(tl.int64) * heads + head
        own = tl.load(totals + place)
        new_top = tl.maximum(top, own)
        fade, weight = tl.exp(top - new_top), tl.exp(own - new_top)
        weighted = weighted * fade + weight * tl.load(partial + place * value_size + dims, dims < value_size, 0.0)
        total = total * fade + weight
        top = new_top
    merged = (weighted / total).to(output.dtype.element_ty)
    tl.store(output + (row.to(tl.int64) * heads + head) * value_size + dims, merged, dims < value_size)
