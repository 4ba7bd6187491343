"""RWKV-7's layers, over the rows of many sequences at once. Short names are those of the checkpoint's weights."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from inferq_worker.engines.rwkv7.checkpoint import Checkpoint
from inferq_worker.engines.rwkv7.recurrence import Batch

_FASTEST_LOG_DECAY = -math.exp(-0.5)
_HEAD_NORM_EPSILON = 64e-5


class State(NamedTuple):
    """What sequences remember. Each part is indexed by layer, then by sequence."""

    matrices: Tensor
    time_shifts: Tensor
    channel_shifts: Tensor


class Network:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.device = checkpoint.device
        self._dtype = checkpoint.dtype
        self._heads, self._head_size = checkpoint.heads, checkpoint.head_size
        self._embeddings = checkpoint.table("emb.weight")
        self._input_norm = checkpoint.norm("blocks.0.ln0")
        self._blocks = [(_TimeMix(checkpoint, n), _ChannelMix(checkpoint, n)) for n in range(checkpoint.layers)]
        self._output_norm = checkpoint.norm("ln_out")
        self._head = checkpoint.linear("head.weight")
        checkpoint.refuse_leftovers()
        self.vocabulary_size = len(self._embeddings)

    def empty_state(self, sequences: int) -> State:
        shape = (len(self._blocks), sequences)
        heads, size = self._heads, self._head_size
        matrices = torch.empty(*shape, heads, size, size, dtype=torch.float32, device=self.device)
        return State(matrices, *torch.empty(2, *shape, heads * size, dtype=self._dtype, device=self.device))

    def forward(self, sequences: Sequence[Sequence[int]], state: State, wanted_rows: list[int]) -> Tensor:
        """Advance the first sequences of `state`, in place. They come in the order that `Batch` asks for."""
        batch = Batch([len(tokens) for tokens in sequences], self.device)
        ids = torch.tensor([token for tokens in sequences for token in tokens], device=self.device)
        x = self._input_norm(functional.embedding(ids, self._embeddings).to(self._dtype))
        first_v = None
        for layer, (time_mix, channel_mix) in enumerate(self._blocks):
            matrices, time_shifts, channel_shifts = (part[layer, : len(sequences)] for part in state)
            change, first_v = time_mix(x, first_v, batch, matrices, time_shifts)
            x += change
            x += channel_mix(x, batch, channel_shifts)
        return self._head(self._output_norm(x[wanted_rows])) if wanted_rows else x.new_empty(0, self.vocabulary_size)


class _TimeMix:
    def __init__(self, checkpoint: Checkpoint, layer: int) -> None:
        prefix = f"blocks.{layer}.att"
        self._heads = checkpoint.heads
        self._norm = checkpoint.norm(f"blocks.{layer}.ln1")
        self._mixes = [checkpoint.vector(f"{prefix}.x_{name}") for name in "rwkvag"]
        self._receptance, self._key, self._value, self._output = (
            checkpoint.linear(f"{prefix}.{name}.weight") for name in ("receptance", "key", "value", "output")
        )
        self._w1, self._w2, self._a1, self._a2, self._g1, self._g2 = (
            checkpoint.linear(f"{prefix}.{name}") for name in ("w1", "w2", "a1", "a2", "g1", "g2")
        )
        self._w0, self._a0, self._k_k, self._k_a, self._r_k, self._scale, self._bias = (
            checkpoint.vector(f"{prefix}.{name}")
            for name in ("w0", "a0", "k_k", "k_a", "r_k", "ln_x.weight", "ln_x.bias")
        )
        if layer:
            self._v0 = checkpoint.vector(f"{prefix}.v0")
            self._v1, self._v2 = checkpoint.linear(f"{prefix}.v1"), checkpoint.linear(f"{prefix}.v2")

    def __call__(
        self, x: Tensor, first_v: Tensor | None, batch: Batch, matrices: Tensor, shifts: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns what to add to `x`, and the first layer's values, which every later layer blends into its own."""
        by_head = (len(x), self._heads, -1)
        x = self._norm(x)
        difference = batch.shift(x, shifts).sub_(x)
        x_r, x_w, x_k, x_v, x_a, x_g = (x.addcmul(difference, mix) for mix in self._mixes)
        r, k, v = self._receptance(x_r), self._key(x_k), self._value(x_v)
        w = self._w2(self._w1(x_w).tanh_()).add_(self._w0).float().sigmoid_().mul_(_FASTEST_LOG_DECAY)
        rate = self._a2(self._a1(x_a)).add_(self._a0).sigmoid_()
        gate = self._g2(self._g1(x_g).sigmoid_())
        if first_v is None:
            first_v = v
        else:
            v.lerp_(first_v, self._v2(self._v1(x_v)).add_(self._v0).sigmoid_())
        # In float16, the floor under the norm would round to zero.
        erased = functional.normalize((k * self._k_k).float().view(by_head), dim=-1).flatten(1)
        k.addcmul_(k, (rate - 1).mul_(self._k_a))
        y = batch.recur(matrices, (r, w, k, v, -erased, erased * rate)).view(by_head)
        y = functional.layer_norm(y, y.shape[-1:], eps=_HEAD_NORM_EPSILON).to(x.dtype)
        y = self._bias.addcmul(y.flatten(1), self._scale)
        y.view(by_head).addcmul_((r * k).mul_(self._r_k).view(by_head).sum(-1, keepdim=True), v.view(by_head))
        return self._output(y.mul_(gate)), first_v


class _ChannelMix:
    def __init__(self, checkpoint: Checkpoint, layer: int) -> None:
        self._norm = checkpoint.norm(f"blocks.{layer}.ln2")
        self._mix = checkpoint.vector(f"blocks.{layer}.ffn.x_k")
        self._key = checkpoint.linear(f"blocks.{layer}.ffn.key.weight")
        self._value = checkpoint.linear(f"blocks.{layer}.ffn.value.weight")

    def __call__(self, x: Tensor, batch: Batch, shifts: Tensor) -> Tensor:
        x = self._norm(x)
        return self._value(self._key(x.lerp(batch.shift(x, shifts), self._mix)).relu_().square_())
