"""Chooses the fastest way to run a model on a CPU that gives the stock model's outputs."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn

from inferq_shared.errors import describe
from inferq_worker.engines import kernels
from inferq_worker.engines.base import Encoded, Frame
from inferq_worker.engines.hf.checkpoint import Checkpoint
from inferq_worker.engines.hf.pooling.fused import FusedLayer
from inferq_worker.engines.hf.pooling.network import Network
from inferq_worker.engines.hf.pooling.unpadded import IMPLEMENTATION, UnpaddedTrunk
from inferq_worker.engines.hf.step import Unsupported
from inferq_worker.engines.packed.linear import pack_linears

_WINDOWS = ("sliding_window", "local_attention", "attention_chunk_size", "window_size")
# An input that long would take too long to check at load.
_LONGEST_CHECKED_WINDOW = 1024
# How far two ways to compute an output may differ, as a share of its length.
_TOLERANCE = 1e-3


def sample_inputs(model: Any, tokens: list[int], frame: Frame, context: int) -> list[Encoded]:
    """Of unequal lengths, and one of them longer than the model's sliding window."""
    window = _window(model, context)
    longest = max(40, window + 16 if window <= _LONGEST_CHECKED_WINDOW else 0)
    lengths = [min(length, context - frame.size) for length in (9, longest, 2)]
    texts = [np.resize(np.roll(tokens, length), length).tolist() for length in lengths]
    return [frame.around(text[:1], text[1:]) if frame.between else frame.around(text) for text in texts]


def speed_up(network: Network, checkpoint: Checkpoint, samples: list[Encoded], context: int) -> str:
    """Returns a few words on how the model then runs."""
    model, packs = network.model, checkpoint.packs and kernels.usable("products")
    stock, expected = model.config._attn_implementation, torch.cat(network.outputs(samples))

    def agrees() -> bool:
        with kernels.exactly():
            return bool((torch.cat(network.outputs(samples)) - expected).norm() <= _TOLERANCE * expected.norm())

    try:
        if _window(model, context) > _LONGEST_CHECKED_WINDOW:
            raise Unsupported("its sliding window is too long to check")
        if not model._can_set_attn_implementation():
            raise Unsupported("it has its own attention")
        model.set_attn_implementation(IMPLEMENTATION)
        network.unpadded = UnpaddedTrunk(model.base_model, in_integers=packs)
        if not agrees():
            raise Unsupported("its outputs differ without padding")
    except Exception as error:
        path = f"batched, with padding: {error if isinstance(error, Unsupported) else describe(error)}"
        network.unpadded = None
        if model.config._attn_implementation != stock:
            model.set_attn_implementation(stock)
    else:
        path = "batched"
        _fuse(model.base_model, agrees)
    if packs:
        pack_linears(model.base_model, checkpoint.packed_files, every=True)
    return path


def _window(model: Any, context: int) -> int:
    """The longest sliding window that an input can outgrow, or 0."""
    stated = (getattr(model.config.get_text_config(), name, None) for name in _WINDOWS)
    return max((size for size in stated if isinstance(size, int) and size < context), default=0)


def _fuse(trunk: Any, agrees: Callable[[], bool]) -> None:
    if not (stock := getattr(getattr(trunk, "encoder", None), "layer", None)):
        return
    with suppress(Exception):
        trunk.encoder.layer = nn.ModuleList(map(FusedLayer, stock))
        if agrees():
            return
    trunk.encoder.layer = stock
