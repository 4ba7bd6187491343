"""Packed weights in 8 bits, balanced against their inputs by SmoothQuant."""

from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from inferq_worker.engines.base import Engine, Feed, Vocabulary
from inferq_worker.engines.kernels.packing import PackedWeights
from inferq_worker.engines.packed.files import PackedFiles
from inferq_worker.engines.packed.linear import PackedLinear

# It only has to show which inputs of each layer run large, and that depends little on the text.
_SAMPLE = """The river rises in the hills and runs to the sea. On its way it passes three towns, a mill and a castle.
Q: What is 12 times 34? A: It is 408, because 12 * 30 = 360 and 12 * 4 = 48.
def mean(values):
    return sum(values) / len(values) if values else None
{"name": "Lisbon", "founded": -1200, "capital": true}
Il pleut depuis ce matin. Heute ist es kalt. Сегодня тепло. 今天天气很好。
Thanks for your letter! I'm sorry that we couldn't come, but we hope to see you all in June."""


def quantize_linears(model: Any, engine: Engine, vocabulary: Vocabulary, files: PackedFiles) -> None:
    """Convert the linear layers that text passes through."""
    tokens = vocabulary.encode(_SAMPLE, controls=False)[: engine.context_tokens]
    names = {module: name for name, module in model.named_modules() if isinstance(module, PackedLinear)}
    # The whole sample runs only if some layer's file is missing.
    calibrate = cache(partial(_input_sizes, names, engine, tokens))

    def convert(linear: PackedLinear) -> PackedWeights:
        return to_int8(linear.packed, calibrate()[linear])

    for linear in _input_sizes(names, engine, tokens[:2]):
        linear.packed = files.get(f"{names[linear]}.int8", partial(convert, linear))


def to_int8(packed: PackedWeights, input_sizes: Tensor) -> PackedWeights:
    """An input channel with large values is scaled down, and its weights up, to the same size."""
    weight_sizes = torch.stack([piece.square().sum(0) for piece in packed.pieces()]).sum(0).sqrt()
    return packed.to_int8((_floored(input_sizes) / _floored(weight_sizes)).sqrt())


def _floored(sizes: Tensor) -> Tensor:
    """An input that is small in the calibration text may be large in another."""
    return sizes.clamp(min=max(float(sizes.median()) / 2, 1e-12))


def _input_sizes(linears: Iterable[PackedLinear], engine: Engine, tokens: list[int]) -> dict[PackedLinear, Tensor]:
    sizes: dict[PackedLinear, Tensor] = {}

    def measure(module: PackedLinear, arguments: tuple[Tensor]) -> None:
        # A text's first token is unlike all the others.
        sizes[module] = arguments[0].flatten(end_dim=-2)[1:].norm(dim=0)

    hooks = [linear.register_forward_pre_hook(measure) for linear in linears]
    engine.feed([Feed(0, 0, tokens, len(tokens))])
    engine.free(0)
    for hook in hooks:
        hook.remove()
    return sizes
