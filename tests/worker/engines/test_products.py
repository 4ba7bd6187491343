"""The CPU's integer products, against torch."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from inferq_worker.engines import kernels
from inferq_worker.engines.hf.int8 import to_int8
from inferq_worker.engines.kernels.microkernel import PANEL
from inferq_worker.engines.kernels.packing import pack
from inferq_worker.engines.kernels.products import ADD, GATE, STORE, multiply

GUARD = 64


@pytest.fixture(scope="module")
def arithmetic():
    """As by default."""


def distances(actual, expected):
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1)


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from([0, 1, 2, 5, 7, 11, 13, 25, 150]), min_size=1, max_size=4),
    st.sampled_from([1, 7, 130, 576]),
    st.sampled_from([9, 32, 100]),
)
def test_grouped_products_of_any_shape_equal_the_formula(counts, inputs, outputs):
    torch.manual_seed(0)
    rows, matrices = torch.randn(9, inputs), torch.randn(len(counts), outputs, inputs).bfloat16()
    sources, bounds, bias = torch.randint(9, (sum(counts),)), np.cumsum([0, *counts]), torch.randn(len(counts), outputs)
    groups = zip(matrices.float(), bias, pairwise(bounds), strict=True)
    expected = torch.cat([rows[sources[a:b]] @ matrix.T + added for matrix, added, (a, b) in groups])
    actual = pack(list(matrices), bias).multiply(rows, sources, torch.from_numpy(bounds))
    assert (distances(actual, expected) < 3e-4).all()


@pytest.mark.parametrize("ending", [STORE, ADD, GATE])
@pytest.mark.parametrize("count", [*range(1, 14), 145, 300])
@pytest.mark.parametrize("eight_bits", [False, True])
def test_each_ending_equals_the_formula_and_writes_nothing_outside(count, ending, eight_bits):
    torch.manual_seed(0)
    rows, norm, bias = 5 * torch.randn(count, 336), torch.rand(336), torch.randn(1, 6 * PANEL)
    weight = (torch.randn(6 * PANEL, 336) / 10).bfloat16()
    packed = to_int8(pack([weight], bias), torch.rand(336) + 1) if eight_bits else pack([weight], bias)
    expected = functional.rms_norm(rows, (336,), norm, 0.1) @ weight.float().T + bias
    if ending == GATE:
        expected = functional.silu(expected[:, : 3 * PANEL]) * expected[:, 3 * PANEL :]
    memory = torch.ones(expected.numel() + 2 * GUARD)
    out = memory[GUARD:-GUARD].view_as(expected)
    multiply(
        rows.numpy(), np.arange(count), np.array([0, count]), packed.arrays, norm.numpy(), 0.1, 1, ending, out.numpy()
    )
    assert distances(out, expected + (ending == ADD)).max() < (0.03 if eight_bits else 3e-4)
    assert (torch.cat([memory[:GUARD], memory[-GUARD:]]) == 1).all()


@pytest.mark.parametrize("size", [1e-15, 1.0, 32700 / 128**0.5 / 1024, 1e15])
@pytest.mark.parametrize("used", [1, 2, 4, 128, 1024])
def test_the_formula_holds_for_parallel_vectors_whose_sums_are_the_largest(size, used):
    weight = functional.pad(torch.full((2, used), size) * torch.tensor([[1], [-1]]), (0, 1024 - used))
    expected = weight.double() @ weight.double().T
    torch.testing.assert_close(pack([weight]).multiply(weight).double(), expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("width", [48, 576, 1024])
@pytest.mark.parametrize("eight_bits", [False, True])
def test_the_formula_holds_despite_outliers_and_each_row_is_on_its_own(width, eight_bits):
    torch.manual_seed(0)
    weight, bias, rows = torch.randn(40, width), torch.randn(40), torch.randn(20, width)
    rows[:, 3] *= 100
    rows[0, 7], rows[1], rows[2, 0], rows[3, 1] = 1e4, 0, torch.nan, torch.inf
    packed = to_int8(pack([weight], bias), rows[4:].norm(dim=0)) if eight_bits else pack([weight], bias)
    actual = packed.multiply(rows)
    close = distances(actual, rows @ weight.T + bias) < (0.03 if eight_bits else 1e-3)
    assert close.tolist() == [row not in (2, 3) for row in range(20)]
    assert not actual[2:4].isfinite().any()
    assert packed.multiply(rows[5:6]).equal(actual[5:6])
    assert distances(packed.unpack(torch.tensor([39, 0])), weight[[39, 0]]).max() < (0.03 if eight_bits else 3e-4)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_shows_in_its_own_output(bad):
    weight = torch.ones(3, 300)
    weight[1, 5] = bad
    assert pack([weight]).multiply(torch.ones(1, 300)).isfinite().tolist() == [[True, False, True]]


def test_exact_products_are_as_close_as_float32s():
    torch.manual_seed(0)
    packed, rows = pack([torch.randn(64, 500)]), torch.randn(20, 500)
    with kernels.exactly():
        assert distances(packed.multiply(rows), rows @ packed.unpack(torch.arange(64)).T).max() < 2e-6


def test_rows_of_the_wrong_width_and_tokens_out_of_range_are_refused():
    packed = pack([torch.ones(3, 16)])
    with pytest.raises(RuntimeError, match="takes 16 float32"):
        packed.multiply(torch.ones(1, 32))
    for token in (-1, 3):
        with pytest.raises(IndexError):
            packed.unpack(torch.tensor([token]))
