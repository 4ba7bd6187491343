"""Convolutions, gated delta nets and Mamba-2 in a packed batch, by kernels that advance each slot's state in place.

Only the functions that look back are replaced, so the layer's projections run once over all of the step's rows.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN

from inferq_worker.engines.hf.mixers import replace_in_steps
from inferq_worker.engines.hf.step import Unsupported, running
from inferq_worker.engines.kernels import recurrence
from inferq_worker.engines.kernels.vectors import LANES, Floats


def run_compiled(mixers: list[nn.Module]) -> None:
    replacements: dict[str, Callable[..., Any]] = {
        "causal_conv1d_fn": _convolve,
        "torch_chunk_gated_delta_rule": _gated_delta_rule,
        "mamba2_chunk_scan": _mamba2_scan,
    }
    for mixer in mixers:
        for name, replacement in replacements.items():
            replace_in_steps(mixer, name, partial(_unless_grouped, replacement))


def _unless_grouped(replacement: Callable[..., Any], stock: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    return (stock if running.get().in_groups else replacement)(*arguments, **options)


def _array(tensor: Tensor) -> Floats:
    return tensor.contiguous().numpy()


def _convolve(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    step, (channels, taps) = running.get(), weight.shape
    if channels % LANES or dilation != 1 or hidden.shape != (1, channels, len(step.new_cells)):
        raise Unsupported("the kernel does not take its convolution")
    states, fused = step.next_state((taps - 1, channels), hidden).numpy(), activation in ("silu", "swish")
    rows, kernel, shift = map(_array, (hidden[0].T, weight.T, weight.new_zeros(channels) if bias is None else bias))
    output = torch.from_numpy(recurrence.convolve(rows, kernel, shift, fused, states, step.slots, step.bounds)).T[None]
    return output if fused or not activation else ACT2FN[activation](output)


def _gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, use_qk_l2norm_in_kernel: bool = False, **_: Any
) -> tuple[Tensor, None]:
    scale = query.shape[3] ** -0.5
    if use_qk_l2norm_in_kernel:
        query, key = query * (_inverse_length(query) * scale), key * _inverse_length(key)
    else:
        query = query * scale
    return _scan(query, key, value, g.exp(), beta, delta=True), None


def _inverse_length(vectors: Tensor) -> Tensor:
    return (vectors.norm(dim=3, keepdim=True).square() + 1e-6).rsqrt()  # type: ignore[no-any-return]


def _mamba2_scan(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    *,
    dt_bias: Tensor,
    dt_limit: tuple[float, float] = (0, torch.inf),
    **options: Any,
) -> Tensor:
    steps = functional.softplus(dt + dt_bias).clamp(*dt_limit)
    return _scan(c, b, x, (steps * a).exp(), steps, delta=False).addcmul_(x, options["D"][:, None])


def _scan(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, rate: Tensor, delta: bool) -> Tensor:
    step, (_, rows, heads, size) = running.get(), value.shape
    shapes_fit = decay.shape == rate.shape == (1, len(step.new_cells), heads) and query.shape == key.shape
    if not shapes_fit or key.shape[1] != rows or size % LANES or key.shape[3] % 2 or heads % key.shape[2]:
        raise Unsupported("the kernel does not take its recurrence")
    states = step.next_state((heads, size // LANES, key.shape[3], LANES), value).numpy()
    q, k, v, decays, rates = (_array(tensor[0]) for tensor in (query, key, value, decay, rate))
    return torch.from_numpy(recurrence.scan(q, k, v, decays, rates, delta, states, step.slots, step.bounds))[None]
