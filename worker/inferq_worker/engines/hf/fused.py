"""Runs decoder layers of the commonest design in a few kernels, in place of dozens of torch's operators."""

import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from inferq_worker.engines.common.spans import Span
from inferq_worker.engines.hf.blocks import Scoring
from inferq_worker.engines.hf.step import AttentionCall, Memory, Step, running
from inferq_worker.engines.kernels import rows
from inferq_worker.engines.kernels.vectors import LANES, Floats

log = logging.getLogger(__name__)

_CHECKED_TOKENS = 16


class _NotFusable(Exception):
    """The layer is of another design."""


class FusedLayer(nn.Module):
    """RMS norms before attention and before the MLP, and rotary positions over whole heads."""

    def __init__(self, layer: Any, last: bool) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        # The layer's parts stay where they are, for the model's other code.
        self.stock = layer
        self._last = last
        self._size, self._scoring = attention.head_dim, Scoring(float(attention.scaling))
        # Any other MLP, such as a mixture of experts, runs as it is.
        widths = mlp.joined.widths if hasattr(mlp, "joined") else (0, 1)
        self._gated = widths[0] == widths[1] and widths[0] % LANES == 0 and mlp.config.hidden_act == "silu"
        self._key_heads = attention.joined.widths[1] // self._size
        self._norms = [layer.input_layernorm.weight.numpy(), layer.post_attention_layernorm.weight.numpy()]
        self._epsilon = float(layer.input_layernorm.variance_epsilon)
        head_norms = [
            getattr(attention, name).weight.numpy() for name in ("q_norm", "k_norm") if hasattr(attention, name)
        ]
        self._head_norms = np.array(head_norms, np.float32).reshape(-1, self._size)
        # The kernels check no bounds.
        if (
            len(self._head_norms) not in (0, 2)
            or self._size % (2 * LANES)
            or attention.joined.widths[1] != attention.joined.widths[2]
            or hasattr(attention, "sinks")
            or getattr(attention, "attn_logit_softcapping", None)
        ):
            raise _NotFusable

    def forward(self, hidden: Tensor, *_: Any, position_embeddings: tuple[Tensor, Tensor], **__: Any) -> Tensor:
        attention, mlp, step = self.stock.self_attn, self.stock.mlp, running.get()
        cos, sin = (angles.contiguous().numpy() for angles in position_embeddings)
        if cos.shape != (1, hidden.shape[1], self._size):
            raise _NotFusable
        heads = attention.joined.product(self._normalize(hidden[0], 0)).numpy().reshape(hidden.shape[1], -1, self._size)
        memory = step.keys_and_values(self._key_heads, 2 * self._size, hidden)
        queries = rows.rotate_and_cache(
            heads, cos, sin, self._head_norms, self._epsilon, memory.numpy(), step.new_cells.numpy()
        )
        attended = step.attend(torch.from_numpy(queries), memory, self._scoring).flatten(1)
        # Of the last layer, most tokens need only the keys and values.
        kept = step.wanted if self._last else slice(None)
        middle = attention.o_proj(attended[kept]).add_(hidden[0, kept])
        if self._gated:
            gated: Floats = rows.gate(mlp.joined.product(self._normalize(middle, 1)).numpy())
            output: Tensor = mlp.down_proj(torch.from_numpy(gated)).add_(middle)
        else:
            output = middle.add_(mlp(self._normalize(middle, 1)[None])[0].view_as(middle))
        return hidden.index_copy(1, step.wanted, output[None]) if self._last else output[None]

    def _normalize(self, hidden: Tensor, which: int) -> Tensor:
        return torch.from_numpy(rows.normalize(hidden.contiguous().numpy(), self._norms[which], self._epsilon))


def fuse_layers(model: Any, calls: list[AttentionCall], context_tokens: int) -> None:
    """Fuse the layers if that leaves the logits as they are, at positions from all over the context."""
    decoder = model.get_decoder()
    if not (stock := getattr(decoder, "layers", None)):
        return
    try:
        fused = nn.ModuleList(FusedLayer(layer, layer is stock[-1]) for layer in stock)
        expected = _logits(model, calls, context_tokens)
        decoder.layers = fused
        if not (_logits(model, calls, context_tokens) - expected).norm() < 1e-4 * expected.norm():
            raise _NotFusable
    except Exception as error:
        log.debug("The layers are not fused: %r", error)
        decoder.layers = stock


@torch.inference_mode()
def _logits(model: Any, calls: list[AttentionCall], context_tokens: int) -> Tensor:
    every = torch.arange(_CHECKED_TOKENS)
    step = Step(Memory(_CHECKED_TOKENS, 1), calls, [Span(every.numpy(), 0, _CHECKED_TOKENS)], [0], every)
    step.long = [True]
    with step.run():
        positions = every[None] * (context_tokens - 1) // (_CHECKED_TOKENS - 1)
        logits: Tensor = model(input_ids=10 + every[None], position_ids=positions, use_cache=False).logits
    return logits
