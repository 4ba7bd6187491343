import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferq_shared.errors import InferqError
from inferq_shared.settings import Settings
from inferq_supervisor.budget import Demand, Plan, plan
from inferq_supervisor.sizes import MemoryUse, require_room, size_of

BUDGET = {"ram": 100}


def waiting(name, mb, waiting_s=10, pool="ram"):
    return Demand(name, {pool: mb}, "unloaded", waiting_s=waiting_s)


def loaded(name, mb, pool="ram", **facts):
    return Demand(name, {pool: mb}, "loaded", **facts)


def test_without_a_budget_whatever_is_wanted_loads():
    claims = [waiting("a", math.inf), waiting("b", 500), waiting("unwanted", 1, None), loaded("c", 500, idle_s=9)]
    assert plan(claims, {}) == Plan(load=["a", "b"])


def test_the_longest_idle_make_room_and_no_more_than_must():
    idle = [loaded("recent", 30, idle_s=1), loaded("old", 30, idle_s=9), loaded("busy", 30, overtime_s=5)]
    assert plan([*idle, waiting("new", 40)], BUDGET) == Plan(unload=["old"])


def test_nothing_is_unloaded_in_vain():
    assert plan([loaded("idle", 20, idle_s=9), loaded("busy", 70), waiting("new", 50)], BUDGET) == Plan()


def test_memory_is_used_only_once_it_has_returned():
    claims = [Demand("old", {"ram": 50}, "stopping"), loaded("idle", 40, idle_s=9), waiting("new", 50)]
    assert plan(claims, BUDGET) == Plan()


@pytest.mark.parametrize(
    ("overtime_s", "running_s", "yields"), [(-1, 0, False), (5, 1, True), (5, 6, False), (50, 11, False)]
)
def test_a_busy_model_finishes_its_turn_and_the_jobs_begun_in_it(overtime_s, running_s, yields):
    claims = [loaded("busy", 60, overtime_s=overtime_s, running_s=running_s), waiting("new", 60)]
    assert plan(claims, BUDGET) == Plan(unload=["busy"] * yields)


def test_a_small_model_cannot_keep_a_large_one_out():
    assert plan([loaded("busy", 50), waiting("large", 80, 9), waiting("small", 30, 1)], BUDGET) == Plan()


def test_each_gpu_has_its_own_budget():
    claims = [loaded("busy", 60, "cuda:0"), waiting("blocked", 60, 9, "cuda:0"), waiting("free", 60, 1, "cuda:1")]
    assert plan(claims, {"cuda:0": 100, "cuda:1": 100}) == Plan(load=["free"])


def test_a_model_of_unknown_size_runs_alone_but_for_the_residents():
    claims = [loaded("resident", 50, resident=True, idle_s=99), waiting("new", math.inf)]
    assert plan(claims, BUDGET) == Plan(load=["new"])
    assert plan([*claims, loaded("idle", 1, idle_s=1)], BUDGET) == Plan(unload=["idle"])


def test_a_returning_resident_waits_for_its_room():
    resident = Demand("resident", {"ram": 60}, "unloaded", resident=True)
    assert plan([resident, loaded("idle", 60, idle_s=1)], BUDGET) == Plan(unload=["idle"])
    assert plan([resident, loaded("idle", 40, idle_s=1)], BUDGET) == Plan(load=["resident"])


@given(st.lists(st.integers(1, 100), min_size=1, max_size=6))
def test_models_that_always_have_work_all_get_whole_turns_within_the_budget(sizes):
    turn_s = 5
    present, since = dict.fromkeys(range(len(sizes)), False), dict.fromkeys(range(len(sizes)), 0)
    for now in range(1, 200):
        claims = [
            loaded(n, mb, overtime_s=now - since[n] - turn_s) if present[n] else waiting(n, mb, now - since[n])
            for n, mb in enumerate(sizes)
        ]
        decided = plan(claims, BUDGET)
        assert all(now - since[n] > turn_s for n in decided.unload)
        for n in decided.load + decided.unload:
            present[n], since[n] = n in decided.load, now
        assert sum(mb for n, mb in enumerate(sizes) if present[n]) <= 100
        assert all(present[n] or now - since[n] <= (turn_s + 2) * len(sizes) for n in present)


def test_a_size_is_the_setting_or_else_the_report():
    devices = {"source": "s", "device": ["cpu", "cuda:1"]}
    settings = Settings(models={"set": {**devices, "memory_mb": 7}, "unset": devices})
    reported = MemoryUse(memory_bytes=2 * 2**20, vram_bytes=3 * 2**20)
    assert size_of(settings, "set", reported) == {"ram": 9, "cuda:1": 7}
    assert size_of(settings, "unset", reported) == {"ram": 4, "cuda:1": 3}
    assert size_of(settings, "unset", MemoryUse()) == {"ram": math.inf, "cuda:1": math.inf}


def test_a_model_that_could_never_fit_is_refused():
    models = {"a": {"source": "s", "memory_mb": 60}, "b": {"source": "s", "memory_mb": 60, "idle_unload_s": 1}}
    with pytest.raises(InferqError, match="a with b takes 120 MB"):
        require_room(Settings(models=models, memory_budget_mb=100))
