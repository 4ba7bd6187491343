import os

import pytest

from inferq_shared.errors import InferqError
from inferq_shared.settings import ModelSettings, load_settings

pytestmark = pytest.mark.usefixtures("clean_start")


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
        ('[models.a]\nsource = "s"\naliases = ["b"]\n[models.b]\nsource = "s"', "an alias of a, already names b"),
        ('[models.a]\nsource = "s"\naliases = ["x"]\n[models.b]\nsource = "s"\naliases = ["x"]', "already names a"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, text, cause):
    (tmp_path / "inferq.toml").write_text(text + "\n")
    with pytest.raises(InferqError, match=cause):
        load_settings()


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
