"""Packed weights in 8 bits, balanced against their inputs by SmoothQuant."""

from typing import Any

import torch
from torch import Tensor

from inferq_worker.engines.base import Engine, Feed, Vocabulary
from inferq_worker.engines.common.linear import PackedLinear
from inferq_worker.engines.kernels.packing import PackedWeights

# It only has to show which inputs of each layer run large, and that depends little on the text.
_SAMPLE = """The river rises in the hills and runs to the sea. On its way it passes three towns, a mill and a castle.
Q: What is 12 times 34? A: It is 408, because 12 * 30 = 360 and 12 * 4 = 48.
def mean(values):
    return sum(values) / len(values) if values else None
{"name": "Lisbon", "founded": -1200, "capital": true}
Il pleut depuis ce matin. Heute ist es kalt. Сегодня тепло. 今天天气很好。
Thanks for your letter! I'm sorry that we couldn't come, but we hope to see you all in June."""


def to_int8(linear: PackedLinear, input_sizes: Tensor) -> None:
    """An input channel with large values is scaled down, and its weights up, to the same size."""
    weight = linear.packed.unpack(torch.arange(linear.packed.outputs))
    balance = (_floored(input_sizes) / _floored(weight.square().sum(0).sqrt())).sqrt()
    linear.packed = PackedWeights([weight], linear.bias, balance)


def _floored(sizes: Tensor) -> Tensor:
    """An input that is small in the calibration text may be large in another."""
    return sizes.clamp(min=max(float(sizes.median()) / 2, 1e-12))


def quantize_linears(model: Any, engine: Engine, vocabulary: Vocabulary) -> None:
    """Convert the linear layers that text passes through."""
    input_sizes: dict[PackedLinear, Tensor] = {}

    def measure(module: PackedLinear, arguments: tuple[Tensor]) -> None:
        # A text's first token is unlike all the others.
        input_sizes[module] = arguments[0].flatten(end_dim=-2)[1:].norm(dim=0)

    hooks = [m.register_forward_pre_hook(measure) for m in model.modules() if isinstance(m, PackedLinear)]
    tokens = vocabulary.encode(_SAMPLE, controls=False)[: engine.context_tokens]
    engine.feed([Feed(0, 0, tokens, len(tokens))])
    engine.free(0)
    for hook in hooks:
        hook.remove()
    for linear, sizes in input_sizes.items():
        to_int8(linear, sizes)
