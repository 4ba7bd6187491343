import os

import pytest

from inferq_shared.errors import InferqError
from inferq_shared.settings import ModelSettings, load_settings
from inferq_worker import hardware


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
    [("prot = 1", "prot"), ("port =", "line 1"), ('[models.a]\nsource = "s"\ndevice = "gpu"', "models.a.device")],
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
    models = [
        ModelSettings(source="a"),
        ModelSettings(source="b", replicas=2),
        ModelSettings(source="c", device="cuda"),
    ]
    assert hardware.take_share(models[0], models).threads == 4
