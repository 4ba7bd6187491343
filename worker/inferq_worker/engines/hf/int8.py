"""Matrix products in 8 bits, with a scale for each token and for each output."""

from typing import Any

import torch
from torch import Tensor, nn

from inferq_worker.engines.base import Engine, Feed, Vocabulary
from inferq_worker.engines.common.linear import HalfWeightLinear
from inferq_worker.engines.kernels.quantize import quantize, rescale
from inferq_worker.engines.kernels.vectors import LANES

# It only has to show which inputs of each layer run large, and that depends little on the text.
_SAMPLE = """The river rises in the hills and runs to the sea. On its way it passes three towns, a mill and a castle.
Q: What is 12 times 34? A: It is 408, because 12 * 30 = 360 and 12 * 4 = 48.
def mean(values):
    return sum(values) / len(values) if values else None
{"name": "Lisbon", "founded": -1200, "capital": true}
Il pleut depuis ce matin. Heute ist es kalt. Сегодня тепло. 今天天气很好。
Thanks for your letter! I'm sorry that we couldn't come, but we hope to see you all in June."""


class Int8Linear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, input_sizes: Tensor) -> None:
        """SmoothQuant: an input channel with large values is scaled down, and its weights up, to the same size."""
        super().__init__()
        weight_sizes = weight.norm(dim=0)
        balance = (_floored(input_sizes) / _floored(weight_sizes)).sqrt()
        integers, self._scales = quantize(weight.contiguous().numpy(), balance.numpy())
        self._weight = torch.from_numpy(integers).t().contiguous()
        self._factors = balance.reciprocal().numpy()
        self._bias = (torch.zeros(len(weight)) if bias is None else bias).numpy()

    def forward(self, rows: Tensor) -> Tensor:
        integers, scales = quantize(rows.reshape(-1, len(self._factors)).contiguous().numpy(), self._factors)
        products = torch._int_mm(torch.from_numpy(integers), self._weight).numpy()
        return torch.from_numpy(rescale(products, scales, self._scales, self._bias).reshape(*rows.shape[:-1], -1))


def _floored(sizes: Tensor) -> Tensor:
    """An input that is small in the calibration text may be large in another."""
    return sizes.clamp(min=max(float(sizes.median()) / 2, 1e-12))


def quantize_linears(model: Any, engine: Engine, vocabulary: Vocabulary) -> None:
    """Replace the linear layers that text passes through."""
    input_sizes: dict[nn.Module, Tensor] = {}

    def measure(module: nn.Module, arguments: tuple[Tensor]) -> None:
        # A text's first token is unlike all the others.
        input_sizes[module] = arguments[0].flatten(end_dim=-2)[1:].norm(dim=0)

    places = [
        (parent, name)
        for parent in model.modules()
        for name, child in parent.named_children()
        if type(child) in (HalfWeightLinear, nn.Linear)
    ]
    hooks = [getattr(parent, name).register_forward_pre_hook(measure) for parent, name in places]
    tokens = vocabulary.encode(_SAMPLE, controls=False)[: engine.context_tokens]
    engine.feed([Feed(0, 0, tokens, len(tokens))])
    engine.free(0)
    for hook in hooks:
        hook.remove()
    for parent, name in places:
        linear = getattr(parent, name)
        if (sizes := input_sizes.pop(linear, None)) is not None and len(sizes) % LANES == 0:
            weight, bias = linear.unpack() if isinstance(linear, HalfWeightLinear) else (linear.weight, linear.bias)
            setattr(parent, name, Int8Linear(weight, bias, sizes))
