"""The Triton kernels: run by a GPU or by Triton's interpreter, and compiled for GPUs that need not be here."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from harness import environment
from inferq_worker.engines.common.spans import Mask, Span
from inferq_worker.engines.gpu import plan
from inferq_worker.engines.hf import paged
from inferq_worker.engines.hf.blocks import Blocks, Scoring

DEVICE = torch.device("cpu" if os.getenv("TRITON_INTERPRET") else "cuda")
SPANS = [
    Span(np.r_[:70, 100:120], 0, 20, tiles=((2, 19),)),
    Span(np.r_[:70, 80:85], 20, 1),
    Span(np.r_[:30, 99, 98], 21, 2),
    Span(np.r_[97], 23, 1),
]
CASES = {
    "grouped": {},
    "a group that is no power of 2": {"heads": 7, "key_heads": 1},
    "no groups": {"heads": 2},
    "odd sizes": {"size": 12, "value_size": 20},
    "a window": {"mask": Mask(window=24)},
    "a window past every sequence": {"mask": Mask(window=500)},
    "two-way pictures": {"mask": Mask(two_way=True)},
    "a soft cap and sinks": {"cap": 1.5, "sinks": True},
    "float16": {"dtype": torch.float16},
}


def compare(heads=4, key_heads=2, size=16, value_size=16, mask=Mask(), cap=0.0, sinks=False, dtype=torch.float32):  # noqa: B008
    torch.manual_seed(0)
    query, memory = torch.randn(24, heads, size), torch.randn(130, key_heads, size + value_size)
    # A cell that no slot holds may hold anything.
    memory[sorted({*range(130)}.difference(*(span.cells for span in SPANS)))] = torch.nan
    query, memory = query.to(DEVICE, dtype), memory.to(DEVICE, dtype)
    scoring = Scoring(0.4, cap, torch.randn(heads, device=DEVICE) if sinks else None)
    expected = Blocks(SPANS, query, key_heads, mask).attend(query, memory, scoring)
    actual = paged.attend(query, memory, scoring, plan.plan_paged(SPANS, mask).to(DEVICE))
    tolerance = 1e-5 if dtype == torch.float32 else 5e-3
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("case", CASES)
def test_it_equals_torchs_own_attention(case):
    compare(**CASES[case])


def test_long_sequences_are_split_into_ranges_that_some_rows_do_not_see(monkeypatch):
    monkeypatch.setattr(plan, "_SPLIT_KEYS", 8)
    compare(heads=2, key_heads=1, mask=Mask(window=12), sinks=True)


def test_a_kernel_that_is_wrong_is_not_used(monkeypatch, caplog):
    query, memory = torch.zeros(1, 2, 16, device=DEVICE), torch.zeros(1, 1, 32, device=DEVICE)
    assert paged.usable(query, memory, Scoring(1))
    monkeypatch.setattr(paged, "attend", lambda query, *_: query)
    assert not paged.usable(query, memory, Scoring(1, cap=7.0))
    assert "Paged attention is not used" in caplog.text


def test_a_shared_prefix_is_read_once_for_every_16_jobs():
    spans = [Span(np.r_[:2000, 2000 + 10 * job : 2010 + 10 * job], job, 1) for job in range(64)]
    tasks = plan.plan_paged(spans, Mask()).tasks
    assert int((tasks[:, 3] - tasks[:, 2]).sum()) == 4 * 2000 + 64 * 10


COMPILE = """
import json, sys, types, numpy as np, torch, triton
from triton.backends.compiler import GPUTarget
capability, dtype, size, width = json.loads(sys.argv[1])
target = GPUTarget("cuda", capability, 32)
triton.runtime.driver.set_active(types.SimpleNamespace(
    get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
))
triton.JITFunction.__getitem__ = lambda kernel, grid: lambda *args, **options: print(
    kernel.warmup(*args, grid=grid, **options).metadata.shared
)
from inferq_worker.engines.common.spans import Mask, Span
from inferq_worker.engines.gpu import attention, plan
query, memory = (torch.zeros(shape, dtype=getattr(torch, dtype)) for shape in ((1, 32, size), (1, 8, width)))
cap, sinks = (30.0, query[0, :, 0]) if size == 256 else (0.0, None)
attention.attend(query, memory, 0.1, cap, sinks, plan.plan_paged([Span(np.arange(1), 0, 1)], Mask()))
"""


@pytest.mark.parametrize("layer", [(90, "bfloat16", 128, 256), (86, "bfloat16", 256, 512)], ids=["H100", "RTX 3090"])
def test_it_compiles_for_a_gpu_and_fits_its_shared_memory(layer, tmp_path):
    variables = environment(TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    run = subprocess.run(
        [sys.executable, "-c", COMPILE, json.dumps(layer)], env=variables, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    attend_bytes, _ = map(int, run.stdout.split())
    assert 0 < attend_bytes <= 99 * 1024
