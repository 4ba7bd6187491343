import socket

import pytest

from inferq_api.catalog import Catalog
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
