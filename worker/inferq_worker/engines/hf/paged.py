"""Whether the GPU's attention kernel can stand in for torch's own operators."""

import logging
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from inferq_shared.errors import describe
from inferq_worker.engines.common.spans import Mask, Span
from inferq_worker.engines.gpu.plan import PagedPlan, plan_paged
from inferq_worker.engines.hf.blocks import Blocks, Scoring

log = logging.getLogger(__name__)


class _Layer(NamedTuple):
    """All that the kernel is compiled for."""

    heads: int
    key_heads: int
    size: int
    width: int
    cap: float
    has_sinks: bool
    dtype: torch.dtype
    device: torch.device


def usable(query: Tensor, memory: Tensor, scoring: Scoring) -> bool:
    shape = query.shape[1], memory.shape[1], query.shape[2], memory.shape[2]
    return _passes(_Layer(*shape, scoring.cap, scoring.sinks is not None, query.dtype, query.device))


def attend(query: Tensor, memory: Tensor, scoring: Scoring, plan: PagedPlan) -> Tensor:
    # Triton comes only with torch's builds for GPUs.
    from inferq_worker.engines.gpu import attention

    return attention.attend(query, memory, *scoring, plan)


@cache
def _passes(layer: _Layer) -> bool:
    try:
        _check(layer)
    except Exception as error:
        log.warning("Paged attention is not used, so this model is slower than it could be: %s", describe(error))
        return False
    return True


def _check(layer: _Layer) -> None:
    """On a chunk of a prompt and two single tokens, which share a prefix."""
    generator = torch.Generator().manual_seed(0)
    shapes = (22, layer.heads, layer.size), (120, layer.key_heads, layer.width), (layer.heads,)
    query, memory, sinks = (torch.randn(shape, generator=generator).to(layer.device, layer.dtype) for shape in shapes)
    scoring = Scoring(layer.size**-0.5, layer.cap, sinks if layer.has_sinks else None)
    spans = [Span(np.r_[:70, 100:120], 0, 20), Span(np.r_[:70, 80:85], 20, 1), Span(np.r_[:30, 99], 21, 1)]
    tolerance = 1e-4 if layer.dtype == torch.float32 else 0.03
    expected = Blocks(spans, query, layer.key_heads, Mask()).attend(query, memory, scoring)
    actual = attend(query, memory, scoring, plan_paged(spans, Mask()).to(layer.device))
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
