"""Runs decoder layers of the commonest design in one kernel, in place of dozens of torch's operators for each."""

import logging
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from inferq_worker.engines.common.spans import Span
from inferq_worker.engines.hf.precision import tolerance
from inferq_worker.engines.hf.step import AttentionCall, Memory, Step, cache_array, running
from inferq_worker.engines.kernels import decoder, exact, exactly
from inferq_worker.engines.kernels.attention import fits
from inferq_worker.engines.kernels.microkernel import PANEL

log = logging.getLogger(__name__)

_CHECKED_TOKENS = 16


class _NotFusable(Exception):
    """The layer is of another design."""


class FusedLayers(nn.Module):
    """Neighbours with RMS norms before attention and before the MLP, and rotary positions over whole heads."""

    def __init__(self, layers: list[Any], last: bool) -> None:
        super().__init__()
        # The layers' parts stay where they are, for the model's other code.
        self.stock = nn.ModuleList(layers)
        self._last, self._with_mlp = last, _has_gated_mlp(layers[0])
        self._size, (queries, keys, _) = layers[0].self_attn.head_dim, layers[0].self_attn.joined.widths
        self._key_heads, self._group = keys // self._size, queries // keys
        self._layers = decoder.list_of(self._arrays_of(layers[0]))
        for layer in layers[1:]:
            decoder.append(self._layers, self._arrays_of(layer))

    def _arrays_of(self, layer: Any) -> decoder.Layer:
        attention, size, keys = layer.self_attn, self._size, self._size * self._key_heads
        linears = [attention.joined.product, attention.o_proj]
        # An MLP that is left out still needs matrices of the right type in its place.
        linears += [layer.mlp.joined.product, layer.mlp.down_proj] if self._with_mlp else linears
        norms = np.stack([layer.input_layernorm.weight.numpy(), layer.post_attention_layernorm.weight.numpy()])
        head_norms = [getattr(attention, n).weight.numpy() for n in ("q_norm", "k_norm") if hasattr(attention, n)]
        width = norms.shape[1]
        # The kernels check no bounds.
        if (
            [norm.shape for norm in head_norms] not in ([], [(size,)] * 2)
            or size % PANEL
            or width % PANEL
            or not fits(size, 2 * size)
            or attention.joined.widths != [self._group * keys, keys, keys]
            or {*(m.packed.inputs for m in linears[::2]), *(m.packed.outputs for m in linears[1::2])} != {width}
            or attention.o_proj.packed.inputs != self._group * keys
            or hasattr(attention, "sinks")
            or getattr(attention, "attn_logit_softcapping", None)
        ):
            raise _NotFusable
        heads, output, gate_and_up, down = (linear.packed.arrays for linear in linears)
        numbers = float(layer.input_layernorm.variance_epsilon), float(attention.scaling)
        return decoder.Layer(
            heads, output, gate_and_up, down, norms, np.array(head_norms, np.float32).reshape(-1, size), *numbers
        )

    def forward(self, hidden: Tensor, *_: Any, position_embeddings: tuple[Tensor, Tensor], **__: Any) -> Tensor:
        step, count = running.get(), len(self.stock)
        cos, sin = (angles.contiguous().numpy() for angles in position_embeddings)
        if cos.shape != (1, hidden.shape[1], self._size):
            raise _NotFusable
        memory = cache_array(step.keys_and_values(self._key_heads, 2 * self._size, hidden, count))
        kept = step.wanted.numpy() if self._last else np.arange(hidden.shape[1])
        places = memory, step.new_cells.numpy(), step.take_plan(self._group, count), kept
        rows = decoder.run_layers(
            hidden[0].numpy().copy(), self._layers, self._with_mlp, 1 + exact.get(), (cos[0], sin[0]), *places
        )
        output = torch.from_numpy(rows)[None]
        if not self._with_mlp:
            layer: Any = self.stock[0]
            output += layer.mlp(layer.post_attention_layernorm(output))[0].view_as(output)
        return hidden.index_copy(1, step.wanted, output) if self._last else output


def _has_gated_mlp(layer: Any) -> bool:
    """Any other MLP, such as a mixture of experts, runs as it is."""
    if not hasattr(mlp := layer.mlp, "joined"):
        return False
    width = mlp.down_proj.packed.inputs
    return bool(mlp.joined.widths == [width, width] and width % PANEL == 0 and mlp.config.hidden_act == "silu")


def fuse_layers(model: Any, calls: list[AttentionCall]) -> None:
    """Neighbours are fused together if they share a mask, and nothing else has to run between them."""
    text_model = model.get_decoder()
    # Some vision models add features of their pictures between layers.
    together = not hasattr(model.config, "vision_config")
    if [call.source for call in calls] != list(range(len(text_model.layers))):
        raise _NotFusable
    keys = {
        layer: call.mask if together and _has_gated_mlp(layer) else call.source
        for layer, call in zip(text_model.layers, calls, strict=True)
    }
    runs = [list(run) for _, run in groupby(keys, keys.get)]
    text_model.layers = nn.ModuleList(FusedLayers(run, run is runs[-1]) for run in runs)


def can_fuse(model: Any, calls: list[AttentionCall], context_tokens: int) -> bool:
    """Whether fusing leaves the logits as they are, at positions from all over the context."""
    text_model = model.get_decoder()
    if not (stock := getattr(text_model, "layers", None)):
        return False
    try:
        fuse_layers(model, calls)
        actual = _logits(model, calls, context_tokens)
    except Exception as error:
        log.debug("The layers are not fused: %r", error)
        return False
    finally:
        text_model.layers = stock
    expected = _logits(model, calls, context_tokens)
    return bool((actual - expected).norm() < tolerance(model) * expected.norm())


@exactly()
@torch.inference_mode()
def _logits(model: Any, calls: list[AttentionCall], context_tokens: int) -> Tensor:
    every = torch.arange(_CHECKED_TOKENS)
    memory = Memory(_CHECKED_TOKENS, 1)
    step = Step(memory, calls, [Span(every.numpy(), 0, _CHECKED_TOKENS)], [0], every)
    step.long = [True]
    with step.run():
        positions = every[None] * (context_tokens - 1) // (_CHECKED_TOKENS - 1)
        logits: Tensor = model(input_ids=10 + every[None], position_ids=positions, use_cache=False).logits
    return logits
