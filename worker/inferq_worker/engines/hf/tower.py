"""A vision tower on the CPU's kernels. In its attention every patch sees every other."""

from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.activations import GELUTanh
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from inferq_worker.engines.common.spans import Part
from inferq_worker.engines.hf.precision import is_packed
from inferq_worker.engines.hf.step import runs_compiled
from inferq_worker.engines.kernels import exact

_EXACT, _ROUNDED = "inferq_tower", "inferq_tower_rounded"


def speed_up(model: Any) -> None:
    if model.config.vision_config._attn_implementation == "sdpa":
        model.set_attn_implementation({"vision_config": _ROUNDED if is_packed(model) else _EXACT})
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            # Its patches then lie row by row. Otherwise every layer's residual would be transposed, and copied.
            module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
        elif isinstance(module, GELUTanh):
            vars(module)["act"] = _gelu_tanh
            _gelu_tanh(torch.zeros(64))


def _gelu_tanh(rows: Tensor) -> Tensor:
    from inferq_worker.engines.kernels.activations import gelu_tanh
    from inferq_worker.engines.kernels.vectors import LANES

    if rows.shape[-1] % LANES:
        return functional.gelu(rows, approximate="tanh")
    return torch.from_numpy(gelu_tanh(rows.reshape(-1, rows.shape[-1]).contiguous().numpy())).view(rows.shape)


@lru_cache(maxsize=4)
def _plan(patches: int, group: int, in_integers: bool) -> Any:
    from inferq_worker.engines.kernels.plan import plan_parts

    return plan_parts([Part.unmasked(np.arange(patches), np.arange(patches))], group, in_integers)


def _attention(
    in_integers: bool,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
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
    plan = _plan(query.shape[2], query.shape[1] // key.shape[1], in_integers and not exact.get())
    outputs = [
        attend(q.contiguous().numpy(), torch.cat([k, v], dim=2).numpy(), scale, 0.0, no_sinks, plan)
        for q, k, v in zip(query.transpose(1, 2), key, value, strict=True)
    ]
    return torch.from_numpy(np.stack(outputs)), None


for _name in (_EXACT, _ROUNDED):
    AttentionInterface.register(_name, partial(_attention, _name == _ROUNDED))
    AttentionMaskInterface.register(_name, sdpa_mask)
