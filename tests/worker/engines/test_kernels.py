"""The compiled CPU kernels, and what is built on them."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from inferq_shared.errors import InferqError
from inferq_worker.engines.base import Feed
from inferq_worker.engines.common.cells import Cells
from inferq_worker.engines.hf.blocks import Blocks
from inferq_worker.engines.hf.fused import FusedLayer
from inferq_worker.engines.hf.int8 import Int8Linear
from inferq_worker.engines.hf.plan import Span, plan_attention
from inferq_worker.engines.kernels.attention import attend
from subjects.hf import GQA, save_tiny
from subjects.subject import load
from workloads import SMALLEST_MODEL

needs_vnni = pytest.mark.skipif(not torch.cpu._is_vnni_supported(), reason="needs AVX-512 VNNI")
# Each sequence: an earlier one, how much of it to share, then old and new tokens of its own.
FAMILIES = st.lists(
    st.tuples(
        st.integers(0, 9), st.integers(0, 300), st.sampled_from([0, 7, 150]), st.sampled_from([1, 1, 2, 17, 140])
    ),
    min_size=1,
    max_size=8,
)


def spans_of(family):
    cells, pasts, spans, row = Cells(8000), [], [], 0
    for slot, (source, shared, old, new) in enumerate(family):
        if slot:
            cells.share(source % slot, slot, min(shared, pasts[source % slot]))
        cells.extend(slot, old + new)
        pasts.append(len(cells.of(slot)) - new)
        spans.append(Span(cells.of(slot), row, new))
        row += new
    return spans, row


def plain_attention(query, memory, spans, window):
    size, outputs = query.shape[2], []
    for span in spans:
        own = memory[span.cells].double().repeat_interleave(query.shape[1] // memory.shape[1], 1)
        scores = torch.einsum("qhd,khd->hqk", query[span.row : span.row + span.length].double(), own[..., :size])
        distance = torch.arange(len(own))[-span.length :, None] - torch.arange(len(own))
        scores.masked_fill_((distance < 0) | (distance >= (window or len(own))), -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(2), own[..., size:]))
    return torch.cat(outputs).float()


@settings(max_examples=60)
@given(
    FAMILIES,
    st.sampled_from([(1, 1), (9, 3), (14, 2), (20, 1)]),
    st.sampled_from([(16, 16), (64, 64), (48, 32)]),
    st.sampled_from([None, None, 5, 200]),
)
def test_both_kinds_of_attention_equal_the_formula_and_read_no_other_cell(family, heads, sizes, window):
    torch.manual_seed(0)
    spans, rows = spans_of(family)
    query, memory = torch.randn(rows, heads[0], sizes[0]), torch.full((2500, heads[1], sum(sizes)), torch.nan)
    memory[: max(span.cells.max() for span in spans) + 1].normal_()
    expected = plain_attention(query, memory, spans, window)
    compiled = attend(query.numpy(), memory.numpy(), 1.0, plan_attention(spans, heads[0] // heads[1], window))
    torch.testing.assert_close(torch.from_numpy(compiled), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        Blocks(spans, query, heads[1], window).attend(query, memory, 1.0), expected, atol=1e-4, rtol=0
    )


def test_a_sequence_that_is_not_finite_spoils_only_itself():
    spans, rows = spans_of([(0, 0, 40, 1), (0, 30, 5, 1), (0, 30, 5, 3), (0, 30, 5, 3)])
    query, memory = torch.randn(rows, 4, 16), torch.randn(100, 2, 32)
    memory[[spans[1].cells[31], spans[2].cells[31]], :, 0] = torch.nan
    output = attend(query.numpy(), memory.numpy(), 1.0, plan_attention(spans, 2, None))
    assert np.isfinite(output).all(axis=(1, 2)).tolist() == [True, False, False, False, False, True, True, True]


@pytest.mark.parametrize(
    ("model_type", "options", "fused"),
    [
        ("qwen2", {}, True),
        ("qwen3", {}, True),
        ("granite", {"residual_multiplier": 0.9}, False),
        ("llama", {"hidden_act": "gelu"}, False),
        ("smollm3", {"no_rope_layers": [1, 0]}, False),
    ],
)
def test_layers_are_fused_only_where_that_keeps_the_logits(tmp_path, model_type, options, fused):
    save_tiny(tmp_path, model_type, head_dim=32, **GQA, **options)
    layers = load(tmp_path, device="cpu").engine._model.model.layers
    assert [isinstance(layer, FusedLayer) for layer in layers] == [fused, fused]


@pytest.mark.parametrize("width", [48, 576, 1024])
def test_an_int8_product_is_close_despite_outliers_and_each_row_is_on_its_own(width):
    torch.manual_seed(0)
    weight, bias, rows = torch.randn(40, width), torch.randn(40), torch.randn(20, width)
    rows[:, 3] *= 100
    rows[0, 7], rows[1], rows[2, 0] = 1e4, 0, torch.nan
    linear = Int8Linear(weight, bias, rows[3:].norm(dim=0))
    actual, expected = linear(rows), rows @ weight.T + bias
    close = (actual - expected).norm(dim=1) <= 0.03 * expected.norm(dim=1)
    assert close.tolist() == [row != 2 for row in range(20)]
    assert actual[2].isnan().all()
    assert linear(rows[5:6]).equal(actual[5:6])


@needs_vnni
def test_int8_stays_close_to_the_real_model():
    text = "A library lends books to its members, who may keep each one for three weeks before a small fine is due. "
    log_odds = []
    for int8 in (False, True):
        model = load(SMALLEST_MODEL, device="cpu", int8=int8)
        tokens = model.vocabulary.encode(text + "Write a notice that explains this to a child.", controls=False)
        log_odds.append(torch.from_numpy(model.engine.feed([Feed(0, 0, tokens, len(tokens))])).log_softmax(1))
    exact, rounded = log_odds
    assert 1e-5 < (exact.exp() * (exact - rounded)).sum(1).mean() < 5e-3


@pytest.mark.parametrize(
    ("vnni", "options", "cause"),
    [
        (True, {}, "int8 needs a model whose jobs can be batched"),
        (True, {"dtype": "bfloat16"}, "int8 needs a CPU, and dtype left unset"),
        (False, {}, "int8 needs a processor with AVX-512 VNNI"),
    ],
)
def test_int8_is_refused_where_it_cannot_be_honoured(tmp_path, monkeypatch, vnni, options, cause):
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: vnni)
    save_tiny(tmp_path, "mamba")
    with pytest.raises(InferqError, match=cause):
        load(tmp_path, device="cpu", int8=True, **options)
