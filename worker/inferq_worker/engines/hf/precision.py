"""32-bit arithmetic on a CPU, with the large matrices left in 16 bits."""

from typing import Any

from torch import nn

from inferq_worker.engines.common.linear import HalfEmbedding, pack_linears
from inferq_worker.engines.hf.experts import pack_experts


def widen_arithmetic(model: Any) -> None:
    pack_experts(model)
    pack_linears(model)
    if type(embedding := model.get_input_embeddings()) is nn.Embedding and embedding.weight.element_size() == 2:
        model.set_input_embeddings(HalfEmbedding(embedding.weight))
    model.float()
