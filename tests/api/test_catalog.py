import socket

import pytest

from inferq_api.catalog import Catalog
from inferq_shared.settings import ModelSettings
from inferq_shared.store.supervisors import SupervisorRecord
from inferq_shared.store.workers import Worker


def supervisor(state, silent_s=-1, error=None):
    return SupervisorRecord(state, "m", state, error=error, alive=silent_s < 0, silent_s=silent_s)


@pytest.mark.parametrize(
    ("other", "fails"),
    [(supervisor("loaded"), False), (supervisor("stopped", 9), False), (supervisor("stopped", 999), True)],
)
def test_one_machines_failure_ends_jobs_only_if_no_other_may_serve_them(other, fails):
    assert bool(Catalog({}, [], [supervisor("failed", error="no"), other]).load_error("m")) == fails


def test_another_machines_model_stays_known_while_it_is_away_but_this_machines_old_one_does_not():
    hosts = {"remote": "elsewhere", "removed": socket.gethostname()}
    dead = [Worker(f"worker_{model}", model, "stopped", 1, {"host": host}, False) for model, host in hosts.items()]
    catalog = Catalog({"m": ModelSettings(source="m")}, [*dead, Worker("worker_m", "m", "ready", 1, {})])
    assert (catalog.names, catalog.state("remote"), catalog.ready) == (["m", "remote"], "away", True)
