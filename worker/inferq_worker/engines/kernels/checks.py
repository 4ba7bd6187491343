"""Each module of kernels against numpy, on one small case. Those not here are checked on the model's logits."""

import numpy as np
import torch


def check_attention(rounds: bool = False) -> None:
    from inferq_worker.engines.common.spans import Mask, Span
    from inferq_worker.engines.kernels.attention import attend
    from inferq_worker.engines.kernels.plan import plan_attention

    random = np.random.default_rng(0)
    queries, memory = (random.standard_normal(shape, np.float32) for shape in ((12, 1, 16), (1, 12, 32)))
    plan = plan_attention([Span(np.arange(11), 0, 11), Span(np.arange(11, 12), 11, 1)], 1, Mask(), rounds)
    weights = np.tril(np.exp(queries[:, 0] @ memory[0, :, :16].T))
    weights[11, :11] = 0
    expected = weights / weights.sum(axis=1, keepdims=True) @ memory[0, :, 16:]
    cache = memory.astype(np.float16).view(np.uint16) if rounds else memory
    actual = attend(queries, cache, 1.0, 0.0, np.empty(0, np.float32), plan)
    np.testing.assert_allclose(actual[:, 0], expected, atol=0.01 if rounds else 1e-4)


def check_products() -> None:
    from inferq_worker.engines.kernels.microkernel import HAS_INTEGER_PRODUCTS
    from inferq_worker.engines.kernels.packing import pack

    if not HAS_INTEGER_PRODUCTS:
        raise NotImplementedError("the processor lacks AVX2")
    random = np.random.default_rng(0)
    rows, matrix = (random.standard_normal(shape, np.float32) for shape in ((13, 150), (40, 150)))
    actual = pack([torch.from_numpy(matrix)]).multiply(torch.from_numpy(rows))
    np.testing.assert_allclose(actual, rows @ matrix.T, atol=0.02)
    # Models with packed weights take this kind too.
    check_attention(rounds=True)
