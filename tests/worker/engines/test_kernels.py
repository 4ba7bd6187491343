"""The compiled CPU kernels, and what is built on them."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from inferq_worker.engines import kernels
from inferq_worker.engines.base import Feed
from inferq_worker.engines.common.cells import Cells
from inferq_worker.engines.common.spans import Mask, Span
from inferq_worker.engines.hf.blocks import Blocks, Scoring
from inferq_worker.engines.hf.fused import FusedLayers
from inferq_worker.engines.hf.step import cache_array
from inferq_worker.engines.kernels import recurrence
from inferq_worker.engines.kernels.activations import gelu_tanh
from inferq_worker.engines.kernels.attention import attend
from inferq_worker.engines.kernels.microkernel import HAS_INTEGER_PRODUCTS
from inferq_worker.engines.kernels.plan import plan_attention
from inferq_worker.engines.kernels.vectors import LANES
from subjects.every import SUBJECTS
from subjects.hf import EXPERTS, GQA, save_tiny
from subjects.subject import load

NO_SINKS = np.empty(0, np.float32)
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
        spans.append(Span(cells.of(slot), row, new, ((1, 4), (4, new - 1)) if new > 5 else ()))
        row += new
    return spans, row


def by_head(memory):
    return cache_array(memory).copy()


def plain_attention(query, memory, spans, mask, scoring):
    size, outputs = query.shape[2], []
    for span in spans:
        own = memory[span.cells].double().repeat_interleave(query.shape[1] // memory.shape[1], 1)
        scores = torch.einsum("qhd,khd->hqk", query[span.row : span.row + span.length].double(), own[..., :size])
        distance = torch.arange(len(own))[-span.length :, None] - torch.arange(len(own))
        future = distance < 0
        for first, last in span.tiles if mask.two_way else ():
            future[first:last, : len(own) - span.length + last] = False
        scores = (scores / scoring.cap).tanh() * scoring.cap if scoring.cap else scores
        scores.masked_fill_(future | (distance >= (mask.window or len(own))), -torch.inf)
        if scoring.sinks is not None:
            scores = torch.cat([scores, scoring.sinks[:, None, None].expand(-1, span.length, 1)], dim=2)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., : len(own)], own[..., size:]))
    return torch.cat(outputs).float()


@settings(max_examples=100)
@given(
    FAMILIES,
    st.sampled_from([(1, 1), (9, 3), (14, 2), (20, 1)]),
    st.sampled_from([(16, 16), (64, 64), (48, 32)]),
    st.builds(Mask, st.sampled_from([None, None, 5, 200]), st.booleans()),
    st.sampled_from([0.0, 0.0, 2.0, 50.0]),
    st.booleans(),
    st.sampled_from([torch.float32, torch.float16]),
)
def test_attention_equals_the_formula_and_reads_no_other_cell(family, heads, sizes, mask, cap, sinks, dtype):
    torch.manual_seed(0)
    spans, rows = spans_of(family)
    query, memory = (
        torch.randn(rows, heads[0], sizes[0]),
        torch.full((2500, heads[1], sum(sizes)), torch.nan, dtype=dtype),
    )
    in_integers = dtype == torch.float16 and HAS_INTEGER_PRODUCTS
    memory[: max(span.cells.max() for span in spans) + 1].normal_()
    scoring = Scoring(1.0, cap, 5 * torch.randn(heads[0]) if sinks else None)
    expected = plain_attention(query, memory, spans, mask, scoring)
    sinks = scoring.sinks.numpy() if sinks else NO_SINKS
    plan = plan_attention(spans, heads[0] // heads[1], mask, in_integers)
    compiled = attend(query.numpy(), by_head(memory), 1.0, cap, sinks, plan)
    torch.testing.assert_close(torch.from_numpy(compiled), expected, atol=0.01 if in_integers else 1e-4, rtol=0)
    torch.testing.assert_close(
        Blocks(spans, query, heads[1], mask).attend(query, memory, scoring), expected, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("in_integers", [False, True])
def test_a_sequence_that_is_not_finite_spoils_only_itself(in_integers):
    spans, rows = spans_of([(0, 0, 40, 1), (0, 30, 5, 1), (0, 30, 5, 3), (0, 30, 5, 3)])
    query, memory = torch.randn(rows, 4, 16), torch.randn(100, 2, 32)
    memory[[spans[1].cells[31], spans[2].cells[31]], :, 0] = torch.nan
    output = attend(query.numpy(), by_head(memory), 1.0, 0.0, NO_SINKS, plan_attention(spans, 2, Mask(), in_integers))
    assert np.isfinite(output).all(axis=(1, 2)).tolist() == [True, False, False, False, False, True, True, True]


def test_gelu_equals_the_formula():
    rows = torch.cat([torch.linspace(-30, 30, 1597), torch.tensor([1e20, -1e10, torch.nan])]).view(-1, 32)
    expected = torch.nn.functional.gelu(rows, approximate="tanh")
    torch.testing.assert_close(torch.from_numpy(gelu_tanh(rows.numpy())), expected, equal_nan=True)


@given(st.lists(st.sampled_from([1, 2, 9]), min_size=1, max_size=3), st.booleans(), st.integers(1, 4))
def test_recurrences_equal_the_formulas_and_touch_no_other_state(lengths, flag, taps):
    torch.manual_seed(0)
    rows, slots, bounds = sum(lengths), np.array([3, 0, 2][: len(lengths)]), np.cumsum([0, *lengths])
    queries, keys = torch.randn(2, rows, 2, 6) / 3
    values, (decays, rates) = torch.randn(rows, 4, 32), torch.rand(2, rows, 4)
    weights, bias = torch.randn(taps, 128), torch.randn(128)
    states, pasts = torch.randn(4, 4, 6, 32), torch.randn(4, taps - 1, 128)
    in_columns, own_pasts = states.unflatten(3, (-1, LANES)).transpose(2, 3).contiguous(), pasts.clone()
    given = (tensor.numpy() for tensor in (queries, keys, values, decays, rates))
    scanned = recurrence.scan(*given, flag, in_columns.numpy(), slots, bounds)
    given = (tensor.numpy() for tensor in (values.flatten(1), weights, bias))
    convolved = recurrence.convolve(*given, flag, own_pasts.numpy(), slots, bounds)
    for row, slot in enumerate(slots.repeat(lengths)):
        query, key = (tensor[row].repeat_interleave(2, 0)[..., None] for tensor in (queries, keys))
        states[slot] *= decays[row, :, None, None]
        states[slot] += key * (rates[row, :, None] * (values[row] - flag * (key * states[slot]).sum(1)))[:, None]
        np.testing.assert_allclose(scanned[row], (query * states[slot]).sum(1), atol=1e-4)
        window = torch.cat([pasts[slot], values[row].view(1, -1)])
        pasts[slot], total = window[1:], (window * weights).sum(0) + bias
        np.testing.assert_allclose(convolved[row], torch.nn.functional.silu(total) if flag else total, atol=1e-4)
    torch.testing.assert_close(in_columns.transpose(2, 3).flatten(3), states, atol=1e-4, rtol=0)
    assert own_pasts.equal(pasts)


@pytest.mark.parametrize("lanes", [width for width in (4, 8) if width < LANES])
def test_the_formulas_hold_in_narrower_registers(lanes):
    narrow = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+f16c,+fma" + ",+avx,+avx2" * (lanes == 8)}
    check = f"from inferq_worker.engines.kernels.vectors import LANES; assert LANES == {lanes}"
    products = [str(Path(__file__).with_name("test_products.py"))] * (lanes == 8)
    arguments = [__file__, *products, "-q", "-k", "formula and not narrower"]
    run = f"import pytest; raise SystemExit(pytest.main({arguments}))"
    done = subprocess.run([sys.executable, "-c", f"{check}; {run}"], env=os.environ | narrow, capture_output=True)
    assert done.returncode == 0, done.stdout.decode() + done.stderr.decode()


@pytest.mark.parametrize("name", ["qwen3-next", "granite4-mamba2", "gpt-oss-sinks", "lfm2-hybrid"])
def test_a_model_still_batches_when_no_kernel_compiles(monkeypatch, caplog, name):
    monkeypatch.setitem(sys.modules, "inferq_worker.engines.kernels.attention", None)
    monkeypatch.setitem(sys.modules, "inferq_worker.engines.kernels.packing", None)
    monkeypatch.setattr(kernels, "usable", kernels.cache(kernels.usable.__wrapped__))
    subject, tokens = SUBJECTS[name](), list(range(100, 160))
    assert (subject.engine.path, "kernels are not used" in caplog.text) == ("batched, with portable attention", True)
    subject.engine.feed([Feed(0, 0, tokens[:30], 0), Feed(1, 0, tokens[:30], 0), Feed(2, 0, tokens[:1], 0)])
    logits = subject.engine.feed([Feed(0, 30, tokens[30:31], 1), Feed(1, 30, tokens[30:], 1), Feed(2, 1, [101], 1)])
    subject.assert_close(logits, [subject.reference_logits(tokens[:length]) for length in (31, 60, 2)])


def test_the_engine_is_imported_without_the_compiler():
    code = "import sys, inferq_worker.engines.hf.load; sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("model_type", "options", "fused"),
    [
        ("qwen2", {}, [2]),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}, [1, 1]),
        ("qwen2", {"hidden_size": 72}, []),
        ("qwen3", {}, [2]),
        ("granite", {"residual_multiplier": 0.9}, []),
        ("llama", {"hidden_act": "gelu"}, [1, 1]),
        ("qwen3_moe", EXPERTS, [1, 1]),
        ("smollm3", {"no_rope_layers": [1, 0]}, []),
    ],
)
def test_layers_are_fused_only_where_that_keeps_the_logits(tmp_path, model_type, options, fused):
    save_tiny(tmp_path, model_type, head_dim=32, **GQA, **options)
    layers = load(tmp_path, device="cpu").engine._model.model.layers
    assert [len(layer.stock) for layer in layers if isinstance(layer, FusedLayers)] == fused
