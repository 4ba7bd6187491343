"""A vision tower's attention, in which every patch sees every other, through the CPU kernel."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from inferq_worker.engines.common.spans import Part
from inferq_worker.engines.hf.step import runs_compiled

IMPLEMENTATION = "inferq_tower"


@lru_cache(maxsize=4)
def _plan(patches: int, group: int) -> Any:
    from inferq_worker.engines.kernels.plan import plan_parts

    return plan_parts([Part.unmasked(np.arange(patches), np.arange(patches))], group)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    causal = options.get("is_causal", getattr(module, "is_causal", True))
    others = {name for name, option in options.items() if option is not None} - {"is_causal", "scaling", "dropout"}
    size = query.shape[3]
    plain = causal is False and attention_mask is None and not others and query.shape[2] == key.shape[2]
    if not plain or not runs_compiled(query, size + value.shape[3]):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    from inferq_worker.engines.kernels.attention import attend

    no_sinks = np.empty(0, np.float32)
    scale = float(options.get("scaling") or size**-0.5)
    plan = _plan(query.shape[2], query.shape[1] // key.shape[1])
    outputs = [
        attend(q.contiguous().numpy(), torch.cat([k, v], dim=2).numpy(), scale, 0.0, no_sinks, plan)
        for q, k, v in zip(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), strict=True)
    ]
    return torch.from_numpy(np.stack(outputs)), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
