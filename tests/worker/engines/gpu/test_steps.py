"""The GPU's way through a step, without a GPU: its results on the CPU, and its calls and copies on the meta device."""

import math
from collections import Counter

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import conformance
from inferq_shared.settings import ModelSettings, Settings
from inferq_worker.engines.base import Feed
from inferq_worker.engines.common import torch_devices
from inferq_worker.engines.common.sizing import kv_budget_bytes
from inferq_worker.engines.common.spans import Mask
from inferq_worker.engines.gpu.logits import shortlists
from inferq_worker.engines.hf import attention, graphs, paged
from inferq_worker.engines.hf.checkpoint import Checkpoint
from inferq_worker.engines.hf.packed import PackedEngine
from inferq_worker.engines.hf.step import AttentionCall, Memory
from inferq_worker.machine.placement import take_share
from subjects import hf


def attend_by_plan(query, memory, scoring, plan):
    """What the kernel computes, which the interpreter is too slow for here."""
    size, group = query.shape[2], query.shape[1] // memory.shape[1]
    ranges = {}
    for first, count, start, end in plan.tasks.tolist():
        for entry, (_, low, high) in enumerate(plan.entries[first : first + count].tolist(), first):
            ranges[entry] = plan.cells[max(low, start) : max(start, min(high, end))]
    outputs = []
    for first, last in plan.row_ranges.tolist():
        entries = plan.by_row[first:last].tolist()
        stored = memory[torch.cat([ranges[entry] for entry in entries])].repeat_interleave(group, 1)
        scores = torch.einsum("hd,khd->hk", query[plan.entries[entries[0], 0]], stored[..., :size]) * scoring.scale
        scores = (scores / scoring.cap).tanh() * scoring.cap if scoring.cap else scores
        sinks = torch.full([len(scores)], -math.inf) if scoring.sinks is None else scoring.sinks
        weights = torch.cat([scores, sinks[:, None]], 1).softmax(1)[:, :-1]
        outputs.append(torch.einsum("hk,khd->hd", weights, stored[..., size:]))
    return torch.stack(outputs)


class Recorder:
    """Like a graph, a replay knows only what Python knew at the recording, and the contents of the same tensors."""

    replays = 0

    def record(self, run):
        def replay():
            Recorder.replays += 1
            run()

        return replay


@pytest.fixture
def as_gpu(monkeypatch):
    monkeypatch.setattr(torch_devices, "is_gpu", lambda _: True)
    monkeypatch.setattr(paged, "usable", lambda *_: True)
    monkeypatch.setattr(paged, "attend", attend_by_plan)
    monkeypatch.setattr(graphs, "Recorder", Recorder)
    Recorder.replays = 0


def subject_of(name):
    return hf.SUBJECTS[name](loading={"dtype": "float32"})


@pytest.mark.parametrize(
    ("name", "replays"),
    [("qwen3-fused", True), ("gemma4-shared-keys", True), ("gpt-oss-sinks", True), ("lfm2-hybrid", False)],
)
def test_the_conformance_suite_passes(as_gpu, name, replays):
    subject = subject_of(name)
    assert subject.engine.path == "batched, with paged attention" + " and CUDA graphs" * replays
    assert subject.engine.shortlist
    for check in conformance.CHECKS:
        conformance.run(check, subject)
    assert (Recorder.replays > 20) == replays


@pytest.mark.parametrize("fault", ["cannot be recorded", "replays stale inputs"])
def test_a_graph_that_fails_its_check_is_not_used(as_gpu, monkeypatch, caplog, fault):
    def record(self, run):
        if fault == "cannot be recorded":
            raise RuntimeError("called a synchronizing CUDA operation")
        run()
        return lambda: None

    monkeypatch.setattr(Recorder, "record", record)
    subject = subject_of("qwen3-fused")
    assert (subject.engine.path, "CUDA graphs are not used" in caplog.text) == ("batched, with paged attention", True)
    conformance.run(conformance.batched_equals_alone, subject)


class Traffic(TorchDispatchMode):
    """Counts bytes. The meta device has no values, so an operation that waits for one raises."""

    def __init__(self, memory):
        super().__init__()
        self.bytes = Counter()
        self._layers = {id(layers) for layers in memory.layers.values()}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if (
            function is torch.ops.aten._to_copy.default
            and args[0].is_meta
            and kwargs.get("device") == torch.device("cpu")
        ):
            self.bytes["to the host"] += args[0].nbytes
            return torch.zeros(args[0].shape, dtype=args[0].dtype)
        result = function(*args, **kwargs)
        reads = self._layers & {id(arg if getattr(arg, "_base", None) is None else arg._base) for arg in args}
        if reads and function is not torch.ops.aten.index_copy_.default and not function.is_view:
            self.bytes["of the KV cache"] += result.nbytes
        return result


@pytest.mark.parametrize("graphed", [False, True])
def test_a_step_of_64_jobs_at_qwen3_8bs_shape_copies_no_kv_and_under_1_mb_to_the_host(as_gpu, monkeypatch, graphed):
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.Qwen3Config(**sizes, head_dim=128, num_hidden_layers=36, vocab_size=151936)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.set_attn_implementation(attention.IMPLEMENTATION)
    launches = []
    monkeypatch.setattr(paged, "attend", lambda query, *_: launches.append(1) or torch.empty_like(query))
    calls, memory = [AttentionCall(Mask(), layer) for layer in range(36)], Memory(4000, 128)
    engine = PackedEngine(model, None, calls, memory, 4000, rewinds=True)
    engine.feed_on_device([Feed(64, 0, [1] * 2000, 0)])
    feeds = [Feed(slot, engine.share(64, slot, 2000), [1], 1) for slot in range(64)]
    engine.graphs = graphs.Graphs(model, memory, calls) if graphed else None
    launches.clear()
    with Traffic(memory) as traffic:
        assert len(shortlists(engine.feed_on_device(feeds), [0] * 64)) == 64
    assert (len(launches), Recorder.replays, traffic.bytes) == (36, graphed, {"to the host": 64 * 128 * 8})


def test_workers_on_one_gpu_cannot_budget_more_than_it_has():
    devices = {"a": "cuda:0", "b": None, "c": "cuda", "elsewhere": "cuda:1", "host": "cpu"}
    settings = Settings(models={name: {"source": "s", "device": device} for name, device in devices.items()})
    budgets = [
        kv_budget_bytes(settings.models[name], take_share(settings, name, 0), 1200) for name in list(devices)[:4]
    ]
    assert budgets == [300, 300, 300, 600]


def test_cudnns_attention_is_turned_off_on_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    torch.backends.cuda.enable_cudnn_sdp(True)
    torch_devices.existing_device("cuda:0")
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_load_in_4bit_quantises_a_mixtures_experts(tmp_path):
    hf.save_tiny(tmp_path, "qwen3_moe", head_dim=32, **hf.GQA, **hf.EXPERTS | {"moe_intermediate_size": 64})
    checkpoint = Checkpoint(ModelSettings(source=str(tmp_path), device="cpu", dtype="float32"))
    whole = checkpoint.read(pack=False)
    # bitsandbytes runs on a CPU too, though too slowly to offer.
    checkpoint._settings.load_in_4bit = True
    small = checkpoint.read(pack=False)
    tokens = torch.arange(10, 40)[None]
    experts = [sum(p.nbytes for name, p in model.named_parameters() if ".experts." in name) for model in (whole, small)]
    assert experts[0] == 8 * experts[1]
    assert torch.cosine_similarity(whole(tokens).logits, small(tokens).logits, dim=2).mean() > 0.9
