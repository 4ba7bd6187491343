import os
from types import SimpleNamespace

import pytest

from inferq_shared.errors import InferqError
from inferq_shared.settings import ModelSettings, Settings, load_settings
from inferq_worker import hardware
from inferq_worker.cores import Cores


@pytest.fixture(autouse=True)
def clean_start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {})


def test_the_command_line_beats_the_environment_which_beats_the_files(tmp_path):
    config = '\ufeffport = 1\r\nhost = "a"\r\nurl = "a"\r\nlease_s = 9\r\n[models.Smol]\r\nsource = "s"\r\n'
    (tmp_path / "inferq.toml").write_bytes(config.encode())
    (tmp_path / ".env").write_bytes("\ufeffINFERQ_URL=b\r\nINFERQ_HOST=b\r\nINFERQ_API_KEY=\r\nHF_TOKEN=t\r\n".encode())
    os.environ |= {"INFERQ_HOST": "c", "INFERQ_PORT": "3"}
    settings = load_settings(port=4, host=None)
    assert (settings.port, settings.host, settings.url, settings.lease_s, settings.api_key) == (4, "c", "b", 9, None)
    assert [model.source for model in settings.serving(["Smol", "org/name"]).models.values()] == ["s", "org/name"]
    assert os.environ["HF_TOKEN"] == "t"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("prot = 1", "prot"),
        ("port =", "line 1"),
        ('[models.a]\nsource = "s"\ndevice = "gpu"', "models.a.device"),
        ('[models.a]\nsource = "s"\ncpus = ["0", "3-1"]', "models.a.cpus"),
        ('[models.a]\nsource = "s"\ncpus = ["0", "1"]\nreplicas = 3', "cpus lists 2 replicas"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, text, cause):
    (tmp_path / "inferq.toml").write_text(text + "\n")
    with pytest.raises(InferqError, match=cause):
        load_settings()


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
    monkeypatch.setattr(hardware, "allowed_cpus", lambda: list(range(allowed)))
    monkeypatch.setattr(hardware.psutil, "cpu_count", lambda logical: 16)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    assert hardware.usable_cores(tmp_path) == cores


def test_workers_on_one_machine_divide_its_cores(monkeypatch):
    monkeypatch.setattr(hardware, "usable_cores", lambda: 12)
    models = {"a": {"source": "a"}, "b": {"source": "b", "replicas": 2}, "c": {"source": "c", "device": "cuda"}}
    assert hardware.take_share(Settings(models=models), "a", 0).threads == 4


@pytest.mark.parametrize(
    ("options", "cpus"),
    [
        ({"cpus": "0-3,8", "replicas": 2}, [[0, 1], [2, 3, 8]]),
        ({"cpus": "4-5", "replicas": 3}, [[4], [4], [5]]),
        ({"cpus": ["0-1", "1"]}, [[0, 1], [1]]),
        ({"device": ["cuda:0", "cuda:1"]}, [None, None]),
    ],
)
def test_each_replica_has_its_cores(options, cpus):
    model = ModelSettings(source="s", **options)
    assert [model.cpus_of(replica) for replica in range(model.replicas)] == cpus


def test_the_command_line_places_replicas():
    model = ModelSettings(source="s", cpus="0-3").placed(device=["cuda:0", "cuda:1"], cpus=None)
    assert (model.replicas, model.device_of(1), model.cpus_of(1)) == (2, "cuda:1", [2, 3])
    with pytest.raises(InferqError, match="device"):
        model.placed(device=["gpu"])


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
    model = hardware.take_device(ModelSettings(source="s.pth", **options), 0)
    assert (os.environ.get("CUDA_VISIBLE_DEVICES"), (model.device, model.strategy)) == (after, seen)


def test_a_hidden_gpu_stays_hidden():
    os.environ["CUDA_VISIBLE_DEVICES"] = "5"
    with pytest.raises(InferqError, match="There is no cuda:1"):
        hardware.take_device(ModelSettings(source="s", device="cuda:1"), 0)


def test_threads_follow_the_busy_workers_on_the_same_cores(tmp_path, monkeypatch):
    def worker(name, cpus):
        monkeypatch.setattr("inferq_worker.cores.allowed_cpus", lambda: cpus)
        monkeypatch.setattr("inferq_worker.cores.usable_cores", lambda: len(cpus))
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
    for change in (apart.work, same.work, same.rest, half.work, half.work):
        change()
        mine.work()
    assert counts == [4, 2, 4, 3]
    assert not (tmp_path / "killed.busy").exists()


def test_cores_that_other_programs_keep_busy_are_left_to_them(monkeypatch):
    clock = SimpleNamespace(now=0, own=0, busy=0)
    monkeypatch.setattr(hardware, "time", SimpleNamespace(monotonic=lambda: clock.now, process_time=lambda: clock.own))
    monkeypatch.setattr(hardware.psutil, "cpu_times", lambda percpu: [SimpleNamespace(user=clock.busy, system=0)] * 8)
    spare, counts = hardware.SpareCpus([0, 1, 2, 3]), []
    for own_s in (0, 3.8, 3, 0, 4):
        clock.now, clock.own, clock.busy = clock.now + 1, clock.own + own_s, clock.busy + 1
        counts.append(spare.count())
    assert counts == [4, 4, 3, 1, 4]
