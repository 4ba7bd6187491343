import socket

import pytest

from inferq_api.catalog import Catalog
from inferq_shared.errors import InferqError
from inferq_shared.settings import ModelSettings
from inferq_shared.store.supervisors import SupervisorRecord
from inferq_shared.store.workers import Worker


def supervisor(state, alive=True, error=None):
    return SupervisorRecord(state, "m", state, error=error, alive=alive)


@pytest.mark.parametrize(
    ("other", "fails"), [(supervisor("loaded"), False), (supervisor("stopped", alive=False), True)]
)
def test_one_machines_failure_is_the_models_only_if_no_other_serves_it(other, fails):
    catalog = Catalog({}, [Worker("w", "m", "ready", 1, {}, other.alive)], [supervisor("failed", error="no"), other])
    assert bool(catalog.load_error("m")) == fails


def test_another_machines_model_stays_known_while_it_is_away_but_this_machines_old_one_does_not():
    hosts = {"remote": "elsewhere", "removed": socket.gethostname()}
    dead = [Worker(f"worker_{model}", model, "stopped", 1, {"host": host}, False) for model, host in hosts.items()]
    catalog = Catalog({"m": ModelSettings(source="m")}, [*dead, Worker("worker_m", "m", "ready", 1, {})])
    assert (catalog.names, catalog.state("remote"), catalog.ready) == (["m", "remote"], "away", True)


def test_a_name_comes_before_an_alias_and_an_alias_before_a_hub_id():
    configured = {
        "a": ModelSettings(source="org/x"),
        "b": ModelSettings(source="org/y", aliases=["org/x", "gpt-4o"]),
        "org/y": ModelSettings(source="/models/z"),
        "tuned": ModelSettings(source="org/base", adapter="org/lora"),
    }
    catalog = Catalog(configured, [])
    asked = ["org/x", "gpt-4o:thinking", "org/y", "org/lora"]
    assert [catalog.choose("chat", name) for name in asked] == ["b", "b", "org/y", "tuned"]
    for name in ("org/base", "/models/z"):
        with pytest.raises(InferqError, match="aliases"):
            catalog.resolve(name)


def test_a_gateway_with_no_settings_knows_aliases_from_supervisors_even_while_they_are_away():
    old, new = (
        SupervisorRecord(n, "m", "loaded", aliases=[n], hub_id="org/m", alive=n == "new") for n in ("old", "new")
    )
    assert [Catalog({}, [], records).aliases("m") for records in ([old], [old, new])] == [
        ["old", "org/m"],
        ["new", "org/m"],
    ]


def test_a_job_that_names_no_model_goes_where_it_went_before_a_restart():
    configured = {name: ModelSettings(source=name) for name in "abc"}
    kinds = {"a": ["embedding"], "b": ["chat"], "c": ["embedding"]}
    workers = [Worker(name, name, "ready", 1, {"kinds": kinds[name]}, alive=name == "c") for name in "abc"]
    assert [Catalog(configured, workers).choose(kind, None) for kind in ("embedding", "chat")] == ["a", "b"]
    declared = configured | {"a": ModelSettings(source="a", kinds=["embedding"])}
    assert Catalog(declared, workers[2:]).choose("embedding", None) == "a"
