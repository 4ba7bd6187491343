"""LongRoPE rotates all of a sequence one way while it is short, and another way once it is long.

A stock model decides by the highest position in the pass. In a packed batch each sequence decides for itself.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inferq_worker.engines.hf.step import running


def short_context_tokens(model: Any) -> float:
    """The longest sequence that takes the short rotation."""
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return math.inf
    return int(rope.get("original_max_position_embeddings") or config.original_max_position_embeddings)


def rotate_by_sequence(model: Any) -> None:
    if (limit := short_context_tokens(model)) == math.inf:
        return
    rotary = model.get_decoder().rotary_emb
    stock = rotary.forward

    def forward(hidden: Tensor, position_ids: Tensor, **options: Any) -> Any:
        if (step := running.get(None)) is None:
            return stock(hidden, position_ids, **options)
        is_long = torch.from_numpy(np.repeat(step.long, np.diff(step.bounds))).to(hidden.device)[:, None]
        short = stock(hidden, position_ids.clamp(max=limit - 1), **options)
        long = stock(hidden, torch.cat([position_ids, torch.full_like(position_ids[:, :1], limit)], dim=1), **options)
        return tuple(torch.where(is_long, far[:, :-1], near) for near, far in zip(short, long, strict=True))

    rotary.forward = forward
