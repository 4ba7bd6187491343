"""Turns on a packed engine's fast pieces for a GPU, each only if it agrees with the portable way."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from inferq_shared.errors import describe
from inferq_worker.engines.base import Feed, Logits
from inferq_worker.engines.gpu.logits import shortlists
from inferq_worker.engines.hf.graphs import Graphs
from inferq_worker.engines.hf.packed import PackedEngine
from inferq_worker.engines.hf.precision import tolerance
from inferq_worker.engines.hf.step import AttentionCall

log = logging.getLogger(__name__)


def speed_up(engine: PackedEngine, model: Any, calls: Sequence[AttentionCall]) -> None:
    """Its first step also takes the KV cache's memory, before a neighbour on the GPU can count that as free."""
    expected = _trial(engine)
    paged = bool(calls) and engine.memory.all_paged
    if _shortlists_agree(torch.from_numpy(expected).to(model.device), expected):
        engine.shortlist = lambda feeds, temperatures: shortlists(engine.feed_on_device(feeds), temperatures)
    # Recurrent layers and LongRoPE decide on the host, for each step, what a graph would have fixed.
    if paged and engine.rewinds and engine.short_context_tokens == math.inf:
        engine.graphs = graphs = Graphs(model, engine.memory, calls)
        errors = np.linalg.norm(_trial(engine) - expected, axis=1) / np.linalg.norm(expected, axis=1)
        if graphs.failed_sizes or not errors.max() < tolerance(model):
            log.warning("CUDA graphs are not used: they do not give this model's logits.")
            engine.graphs = None
    replays = " and CUDA graphs" if engine.graphs else ""
    engine.path = f"batched, with {'paged' if paged else 'portable'} attention{replays}"


def _trial(engine: PackedEngine) -> Logits:
    """The second step has the first one's size but another shape, so a graph must replay it from its inputs alone."""
    steps = [[Feed(0, 0, [11, 12, 13], 1)], [Feed(0, 3, [14], 1), Feed(1, 0, [15, 16, 17], 2)]]
    if engine.context_tokens < 7:
        steps = [[Feed(0, 0, [11], 1)]]
    logits = np.concatenate([engine.feed(feeds).copy() for feeds in steps])
    for slot in (0, 1):
        engine.free(slot)
    return logits


def _shortlists_agree(on_device: torch.Tensor, logits: Logits) -> bool:
    try:
        for row, whole in zip(shortlists(on_device, [1] * len(logits)), logits, strict=True):
            assert row.block_weights is not None
            np.testing.assert_array_equal(np.sort(whole[row.tokens]), np.sort(whole)[-len(row.tokens) :])
            np.testing.assert_array_equal(row.logits, whole[row.tokens])
            np.testing.assert_allclose(row.block_weights.sum(), np.exp(whole - whole.max()).sum(), rtol=1e-3)
    except Exception as error:
        log.warning("Whole rows of logits are copied from the GPU, which is slower: %s", describe(error))
        return False
    return True
