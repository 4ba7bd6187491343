import os
from types import SimpleNamespace

import pytest

from inferq_shared.errors import InferqError
from inferq_shared.settings import ModelSettings, Settings
from inferq_worker.machine import cpus as cpu_info
from inferq_worker.machine import gpus, placement
from inferq_worker.machine.cores import Cores

pytestmark = pytest.mark.usefixtures("clean_start")


@pytest.mark.parametrize(
    ("allowed", "files", "cores"),
    [
        (16, {"cpu.max": "250000 100000"}, 2),
        (16, {"cpu.max": "50000 100000"}, 1),
        (16, {"cpu.max": "max 100000"}, 16),
        (16, {"cpu/cpu.cfs_quota_us": "250000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        (16, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
        (1, {}, 1),
    ],
)
def test_threads_obey_quota_and_affinity(tmp_path, monkeypatch, allowed, files, cores):
    monkeypatch.setattr(cpu_info, "allowed_cpus", lambda: list(range(allowed)))
    monkeypatch.setattr(cpu_info.psutil, "cpu_count", lambda logical: 16)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    assert cpu_info.usable_cores(tmp_path) == cores


def test_workers_on_one_machine_divide_its_cores(monkeypatch):
    monkeypatch.setattr(placement, "usable_cores", lambda: 12)
    models = {"a": {"source": "a"}, "b": {"source": "b", "replicas": 2}, "c": {"source": "c", "device": "cuda"}}
    assert placement.take_share(Settings(models=models), "a", 0).threads == 4


@pytest.mark.parametrize(
    ("before", "options", "after", "seen"),
    [
        (None, {"device": "cuda:2"}, "2", ("cuda:0", None)),
        ("5,GPU-ab", {"device": "cuda:1"}, "GPU-ab", ("cuda:0", None)),
        ("5,6", {"device": "cuda"}, "5,6", ("cuda", None)),
        ("5,6", {"device": "cpu"}, "", ("cpu", None)),
        (None, {}, None, (None, None)),
        (None, {"strategy": "cuda:3 bf16"}, "3", ("cuda:0", "cuda:0 bf16")),
        (None, {"device": "cuda:1", "strategy": "cuda:0 fp16"}, None, ("cuda:1", "cuda:0 fp16")),
    ],
)
def test_a_workers_gpu_is_the_only_one_it_sees(before, options, after, seen):
    os.environ |= {"CUDA_VISIBLE_DEVICES": before} if before else {}
    model = gpus.take_device(ModelSettings(source="s.pth", **options), 0)
    assert (os.environ.get("CUDA_VISIBLE_DEVICES"), (model.device, model.strategy)) == (after, seen)


def test_a_hidden_gpu_stays_hidden():
    os.environ["CUDA_VISIBLE_DEVICES"] = "5"
    with pytest.raises(InferqError, match="There is no cuda:1"):
        gpus.take_device(ModelSettings(source="s", device="cuda:1"), 0)


def test_threads_follow_the_busy_workers_on_the_same_cores(tmp_path, monkeypatch):
    def worker(name, cpus):
        monkeypatch.setattr("inferq_worker.machine.cores.allowed_cpus", lambda: cpus)
        monkeypatch.setattr("inferq_worker.machine.cores.usable_cores", lambda: len(cpus))
        return Cores(name, tmp_path)

    mine, same, half, apart = (
        worker("a", [0, 1, 2, 3]),
        worker("b", [0, 1, 2, 3]),
        worker("c", [2, 3]),
        worker("d", [4]),
    )
    counts = []
    mine.set_threads = counts.append
    (tmp_path / "killed.busy").write_text("[0, 1, 2, 3]")
    for change in (apart.mark_busy, same.mark_busy, same.mark_idle, half.mark_busy, half.mark_busy):
        change()
        mine.mark_busy()
    assert counts == [4, 2, 4, 3]
    assert not (tmp_path / "killed.busy").exists()


def test_cores_that_other_programs_keep_busy_are_left_to_them(monkeypatch):
    clock = SimpleNamespace(now=0, own=0, busy=0)
    monkeypatch.setattr(cpu_info, "time", SimpleNamespace(monotonic=lambda: clock.now, process_time=lambda: clock.own))
    monkeypatch.setattr(cpu_info.psutil, "cpu_times", lambda percpu: [SimpleNamespace(user=clock.busy, system=0)] * 8)
    spare, counts = cpu_info.SpareCpus([0, 1, 2, 3]), []
    for own_s in (0, 3.8, 3, 0, 4):
        clock.now, clock.own, clock.busy = clock.now + 1, clock.own + own_s, clock.busy + 1
        counts.append(spare.count())
    assert counts == [4, 4, 3, 1, 4]
