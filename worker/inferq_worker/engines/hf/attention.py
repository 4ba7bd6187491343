"""The attention function that a stock model calls in a packed batch."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from inferq_worker.engines.hf.blocks import Scoring
from inferq_worker.engines.hf.step import Unsupported, running

IMPLEMENTATION = "inferq_packed"
# What models pass to an attention function that has no bearing on its result, or that its mask says too.
_IDLE_OPTIONS = {
    "dropout",
    "sliding_window",
    "is_causal",
    "position_ids",
    "use_cache",
    "cache_position",
    "output_attentions",
    "output_router_logits",
    "output_hidden_states",
    "return_dict",
    "logits_to_keep",
}


def require_plain(attention_mask: Tensor | None, options: dict[str, Any], idle: set[str]) -> None:
    """Raises Unsupported for a mask, or for an option that is set and not among the `idle` ones."""
    if unknown := [name for name, option in options.items() if option is not None and name not in idle]:
        raise Unsupported(f"its attention uses {', '.join(unknown)}")
    if attention_mask is not None:
        raise Unsupported("its attention has a mask of its own")


def _packed_attention(
    _: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    require_plain(attention_mask, options, _IDLE_OPTIONS)
    step = running.get()
    memory = step.keys_and_values(key.shape[1], key.shape[3] + value.shape[3], key)[0]
    if step.writes_keys:
        new = torch.cat([key[0].transpose(0, 1), value[0].transpose(0, 1)], dim=2)
        memory.index_copy_(0, step.new_cells, new.to(memory.dtype))
    scoring = Scoring(query.shape[3] ** -0.5 if scaling is None else float(scaling), float(softcap or 0), s_aux)
    return step.attend(query[0].transpose(0, 1), memory, scoring)[None], None


AttentionInterface.register(IMPLEMENTATION, _packed_attention)
