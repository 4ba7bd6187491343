"""A layer of the BERT design, with fewer products and copies. It runs only on an unpadded row."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import GELUActivation

from inferq_worker.engines.hf.pooling.unpadded import attend_within_inputs


class FusedLayer(nn.Module):
    def __init__(self, layer: Any) -> None:
        """Raises AttributeError for a layer of another design. Only its outputs show that it is of this one."""
        super().__init__()
        attention = layer.attention.self
        self._heads, self._scale = attention.num_attention_heads, attention.scaling
        self.query, self.keys_and_values = attention.query, _by_head(attention.key, attention.value, self._heads)
        self.output, self.first_norm = layer.attention.output.dense, layer.attention.output.LayerNorm
        self.up, self.down, self.second_norm = layer.intermediate.dense, layer.output.dense, layer.output.LayerNorm
        activation = layer.intermediate.intermediate_act_fn
        self._activate = torch.ops.aten.gelu_.default if isinstance(activation, GELUActivation) else activation

    def forward(self, hidden: Tensor, *_: Any, **__: Any) -> Tensor:
        rows = hidden[0]
        queries = self.query(rows).view(len(rows), self._heads, -1)
        memory = self.keys_and_values(rows).view(len(rows), self._heads, -1).transpose(0, 1)
        attended = attend_within_inputs(queries, memory, self._scale)
        rows = self.first_norm(self.output(attended.flatten(1)).add_(rows))
        result: Tensor = self.second_norm(self.down(self._activate(self.up(rows))).add_(rows))
        return result[None]


def _by_head(key: nn.Linear, value: nn.Linear, heads: int) -> nn.Linear:
    """One layer whose outputs are each head's key and then its value, as the attention kernel reads them."""
    joined = nn.Linear(key.in_features, 2 * key.out_features, device="meta")
    for name in ("weight", "bias"):
        parts = [getattr(linear, name).unflatten(0, (heads, -1)) for linear in (key, value)]
        setattr(joined, name, nn.Parameter(torch.cat(parts, dim=1).flatten(0, 1), requires_grad=False))
    return joined
