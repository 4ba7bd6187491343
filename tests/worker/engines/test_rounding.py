"""Whole models on the CPU's default arithmetic and on int8, and their packed weights on disk."""

import os
import shutil
from functools import partial

import numpy as np
import pytest
import torch
import transformers

import conformance
from inferq_shared.errors import InferqError
from inferq_shared.protocol.text.requests import CompletionRequest
from inferq_shared.settings import ModelSettings
from inferq_worker.engines import kernels
from inferq_worker.engines.base import Feed
from inferq_worker.engines.hf import checkpoint
from inferq_worker.engines.kernels import packing
from inferq_worker.engines.kernels.logits import shortlists
from inferq_worker.engines.packed import files
from inferq_worker.text.decoding.sampler import Sampler
from inferq_worker.text.decoding.scheduler import Scheduler
from inferq_worker.text.decoding.sequence import Sequence
from inferq_worker.text.runner import scheduler_for
from inferq_worker.text.shortlist import Shortlist
from subjects import rwkv7
from subjects.every import SUBJECTS
from subjects.hf import EXPERTS, GQA, save_tiny, with_transformers
from subjects.subject import load
from workloads import SMALLEST_MODEL

ROUNDED = {name: SUBJECTS[name] for name in ("qwen2-fused-windows", "mistral-odd-head-size", "gemma2-soft-cap")}
ROUNDED["smollm2"] = partial(with_transformers, SMALLEST_MODEL)


@pytest.fixture(scope="module")
def arithmetic():
    """As by default."""


@pytest.mark.parametrize("name", ROUNDED)
def test_the_default_arithmetic_conforms(name):
    subject = ROUNDED[name]()
    subject.tolerance = 5e-3
    for check in conformance.CHECKS:
        conformance.run(check, subject)
    assert {layers.dtype for layers in subject.engine.memory.layers.values()} == {torch.float16}


class Recorded(Sequence):
    def advance(self, logits):
        self.rows = [*getattr(self, "rows", ()), (logits.whole() if isinstance(logits, Shortlist) else logits).copy()]
        super().advance(logits)


@pytest.mark.parametrize("options", [{}, {"int8": True}, {"window": 100}], ids=["default", "int8", "window"])
def test_a_seeded_answers_logits_are_the_same_to_the_last_bit_in_any_company(tmp_path, options):
    save_tiny(tmp_path, "mistral", head_dim=32, sliding_window=options.get("window"), **GQA)
    model, tokens = load(tmp_path, device="cpu", int8="int8" in options), list(range(1000, 1400))
    request = CompletionRequest(prompt="a", seed=0, temperature=1, max_tokens=12)

    def logits(step_tokens, company):
        for slot in range(model.engine.slots):
            model.engine.free(slot)
        scheduler, sequence = Scheduler(model.engine, step_tokens), Recorded(model, request, tokens[:250])
        for length, seed in company:
            scheduler.add(Sequence(model, request.model_copy(update={"seed": seed}), [*tokens[:length], 7]))
        scheduler.add(sequence)
        while scheduler.busy:
            scheduler.step()
        return np.stack(sequence.rows), sequence.cached_tokens

    (alone, _), (together, shared) = logits(512, []), logits(37, [(400, None), (171, 1), (3, 2), (249, None)])
    np.testing.assert_array_equal(together, alone)
    assert shared == 171


def test_a_draft_model_leaves_a_seeds_answer_as_it_is_and_must_share_the_vocabulary(tmp_path):
    save_tiny(tmp_path / "model", "mistral", head_dim=32, **GQA)
    settings, runs = ModelSettings(source="unused"), []
    for draft in (None, str(tmp_path / "model")):
        model = load(tmp_path / "model", device="cpu", draft_model=draft)
        request = CompletionRequest(prompt="a", seed=0, temperature=0.1, max_tokens=40, ignore_eos=True)
        scheduler, steps = scheduler_for(model, settings), 0
        scheduler.add(sequence := Sequence(model, request, [10, 20, 30]))
        while scheduler.busy:
            steps += bool(scheduler.step())
        runs.append((sequence.tokens, steps))
    assert runs[1][0] == runs[0][0]
    assert runs[1][1] < 0.75 * runs[0][1]
    save_tiny(tmp_path / "other", "mistral", head_dim=32, **GQA)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "other")
    tokenizer.add_tokens(["<another>"])
    tokenizer.save_pretrained(tmp_path / "other")
    with pytest.raises(InferqError, match="another vocabulary"):
        load(tmp_path / "model", device="cpu", draft_model=str(tmp_path / "other"))


def test_rwkv_conforms_on_packed_weights(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    subject = rwkv7.tiny(strategy=None)
    subject.tolerance = 1e-2
    for check in conformance.CHECKS:
        conformance.run(check, subject)


def test_the_real_model_stays_close_to_float32():
    text = "A library lends books to its members, who may keep each one for three weeks before a small fine is due. "
    text += "Anyone who lives in the town can join for free, and children need only a parent's signature for a card. "
    text += "Books can be renewed twice, at the desk or by telephone, unless another reader has asked for them. "
    log_odds, capacities = [], []
    for options in ({"dtype": "float32"}, {}, {"int8": True}):
        model = load(SMALLEST_MODEL, device="cpu", **options)
        capacities.append(model.engine.free_tokens)
        tokens = model.vocabulary.encode(text + "Write a notice that explains this to a child.", controls=False)
        logits = model.engine.feed([Feed(0, 0, tokens, len(tokens))])
        log_odds.append(torch.from_numpy(logits).double().log_softmax(1))
    default, int8 = ((log_odds[0].exp() * (log_odds[0] - rounded)).sum(1).mean() for rounded in log_odds[1:])
    assert default < 1e-5 < int8 < 5e-3
    assert capacities[1] // 2 == capacities[0]


@pytest.mark.parametrize(
    ("avx2", "options", "cause"),
    [
        (True, {}, "int8 needs a model whose jobs can be batched"),
        (True, {"dtype": "bfloat16"}, "int8 needs a CPU, and dtype left unset"),
        (False, {}, "int8 needs an x86 processor with AVX2"),
    ],
)
def test_int8_is_refused_where_it_cannot_be_honoured(tmp_path, monkeypatch, avx2, options, cause):
    monkeypatch.setattr(kernels, "usable", lambda _: avx2)
    save_tiny(tmp_path, "bloom")
    with pytest.raises(InferqError, match=cause):
        load(tmp_path, device="cpu", int8=True, **options)


@pytest.mark.parametrize("options", [{}, {"top_p": 0.9}, {"top_k": 40}, {"min_p": 0.05}, {"temperature": 0.2}])
def test_a_shortlist_gives_the_token_that_the_whole_row_gives(options):
    request = CompletionRequest(prompt="a", seed=1, **{"temperature": 1, **options})
    logits = (
        np.random.default_rng(0).standard_normal((60, 5008), np.float32) * np.linspace(0.1, 9, 60, dtype="f")[:, None]
    )
    whole, listed, decided = Sampler(request), Sampler(request), 0
    for row, short in zip(logits, shortlists(logits, [request.temperature] * 60), strict=True):
        token = listed.pick_shortlisted(short, short.logits) if isinstance(short, Shortlist) else None
        decided += token is not None
        assert (listed.pick(row) if token is None else token) == whole.pick(row)
    assert decided > 10


def test_greedy_rows_and_rows_that_are_not_finite_stay_whole():
    logits = np.tile(np.linspace(0, 500, 1024, dtype="f"), (4, 1))
    logits[2, 3], logits[3, 3] = np.nan, np.inf
    assert [isinstance(row, Shortlist) for row in shortlists(logits, [1, 0, 1, 1])] == [True, False, False, False]


class TestPackedFiles:
    @pytest.fixture(autouse=True)
    def small_models_are_kept(self, tmp_path, monkeypatch):
        self.cache, self.model, self.packings = tmp_path / "weights", tmp_path / "model", []
        monkeypatch.setattr(checkpoint, "_LEAST_KEPT_BYTES", 0)
        monkeypatch.setattr(files, "_FREE_BYTES", 0)
        monkeypatch.setattr(files, "user_cache_path", lambda _: tmp_path)
        kernels.usable("products")
        monkeypatch.setattr(
            packing, "_pack", lambda *given, pack=packing._pack: self.packings.append(1) or pack(*given)
        )
        save_tiny(self.model, "qwen3_moe", head_dim=32, **GQA, **EXPERTS)

    def start(self, **options):
        """Its logits, and how many matrices it packed."""
        self.packings.clear()
        engine = load(self.model, device="cpu", **options).engine
        return engine.feed([Feed(0, 0, [10, 20, 30], 1)]).tolist(), len(self.packings)

    @pytest.mark.parametrize("int8", [False, True])
    def test_a_second_start_packs_only_what_is_damaged(self, int8):
        logits, packed = self.start(int8=int8)
        assert packed
        assert self.start(int8=int8) == (logits, 0)
        os.truncate(next(self.cache.glob("*/lm_head.pt")), 5000)
        assert self.start(int8=int8) == (logits, 1)

    def test_changed_weights_are_packed_again_and_unused_files_go(self):
        before, packed = self.start()
        (old,) = self.cache.iterdir()
        os.utime(old, (0, 0))
        save_tiny(self.model, "qwen3_moe", head_dim=32, initializer_range=0.2, **GQA, **EXPERTS)
        after, packed_again = self.start()
        assert (after != before, packed_again, old.exists()) == (True, packed, False)

    def test_without_room_or_a_folder_the_weights_stay_in_memory(self, monkeypatch, caplog):
        expected = self.start()
        shutil.rmtree(self.cache)
        self.cache.touch()
        assert self.start() == expected
        self.cache.unlink()
        monkeypatch.setattr(shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=0))
        assert self.start() == expected
        assert (list(self.cache.glob("*/*")), caplog.text.count("Packed weights are not kept")) == ([], 2)
