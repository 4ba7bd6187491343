"""A 16-bit checkpoint on a CPU: its large matrices are packed for integer products, and the rest is float32."""

from typing import Any

from torch import nn

from inferq_worker.engines.hf.experts import pack_experts
from inferq_worker.engines.packed.files import PackedFiles
from inferq_worker.engines.packed.linear import HalfEmbedding, PackedLinear, pack_linears


def widen_arithmetic(model: Any, files: PackedFiles, *, every: bool) -> None:
    """With `every`, float32 matrices are packed too."""
    embedding = model.get_input_embeddings()
    tied = getattr(model.get_output_embeddings(), "weight", None) is embedding.weight
    pack_experts(model, files)
    pack_linears(model, files, every)
    if type(embedding) is nn.Embedding and embedding.weight.element_size() == 2:
        head = model.get_output_embeddings()
        model.set_input_embeddings(
            HalfEmbedding(embedding.weight, head if tied and isinstance(head, PackedLinear) else None)
        )
    model.float()


def is_packed(model: Any) -> bool:
    return any(isinstance(module, PackedLinear) for module in model.modules())


def tolerance(model: Any) -> float:
    """How far two ways to compute the same logits may differ, as a share of their length."""
    return 0.1 if model.dtype.itemsize == 2 else 1e-4
