"""No key, job or batch holds up the rest."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import SCRIPTED, Stack, content, line, until
from inferq_api.services.allocation import Load
from inferq_shared.protocol.fair_share import Flow
from scripted import chat


@pytest.fixture(scope="module")
def users(tmp_path_factory):
    stack = Stack(tmp_path_factory.mktemp("shares"), api_key="first")
    try:
        yield stack.start(), stack.as_key("second")
    finally:
        stack.stop()


def test_an_urgent_job_gets_in_however_many_jobs_the_worker_holds(users, gate):
    first, _ = users
    slow = [first.submit(chat("a", {"wait": gate}), priority=priority) for priority in (9, 7, 5) for _ in range(50)]
    first.wait_for_text(slow[100])
    assert content(first.run(chat("urgent"), priority=0)) == "urgent"
    assert len(first.jobs(status="running")) <= 8 + 2 * 5
    gate.touch()
    assert {(content(job), job["attempts"]) for job in map(first.ended, slow)} == {("a", 1)}


@pytest.mark.parametrize(("jobs", "n"), [(1, 128), (60, 1)])
def test_a_key_that_floods_the_worker_holds_up_neither_anothers_job_nor_its_batch(users, gate, jobs, n):
    first, second = users
    flood = [first.submit(chat("a", {"wait": gate}, n=n)) for _ in range(jobs)]
    first.wait_for_text(flood[0])
    assert content(second.run(chat("hi"))) == "hi"
    assert second.run_batch([line(n, chat("line")) for n in range(3)]).request_counts.completed == 3
    gate.touch()
    assert {first.ended(job_id)["status"] for job_id in flood} == {"succeeded"}


def test_keys_share_a_worker_evenly_however_many_batches_each_has(users, gate):
    first, second = users
    lines = [line(n, chat({"wait": gate}, {"slow": 0.001}, {"random": 10})) for n in range(80)]
    many, one = [first.start_batch(lines) for _ in range(4)], second.start_batch(lines)
    until(lambda: second.jobs(status="running"))
    gate.touch()
    second.ended_batch(one)
    ended_at = max(job["finished_at"] for job in second.jobs(batch_id=one))
    theirs = [job for batch_id in many for job in first.jobs(batch_id=first.ended_batch(batch_id).id)]
    assert 50 <= sum(job["finished_at"] <= ended_at for job in theirs) <= 120


def test_a_small_batch_is_validated_between_the_steps_of_large_ones(users):
    first, _ = users
    data = b"".join(b'{"custom_id": "%d", "body": {}}\n' % n for n in range(50_000))
    large = [first.start_batch(data) for _ in range(3)]
    assert first.run_batch([line(1, chat("x"))]).request_counts.completed == 1
    assert [first.openai.batches.cancel(batch_id).status for batch_id in large] == ["cancelling"] * 3
    assert {first.ended_batch(batch_id).status for batch_id in large} == {"cancelled"}


def test_a_worker_holds_only_what_it_will_soon_run_so_a_free_replica_gets_the_rest(new_stack, gate):
    stack = new_stack({"scripted": {**SCRIPTED["scripted"], "slots": 1, "replicas": 2}}).start()
    until(lambda: [worker["state"] for worker in stack.http.get("/v1/workers").json()["data"]] == ["ready"] * 2)
    stack.wait_for_text(stack.submit(chat("a", {"wait": gate})))
    for _ in range(24):
        stack.submit(chat("b"))
    until(lambda: len(stack.jobs(status="succeeded")) >= 23)


def test_the_next_job_in_order_gets_in_beside_a_less_urgent_one_that_is_already_held():
    load = Load("w", 2)
    load.add(Flow(1, "a"), 1)
    load.add(Flow(7, "a"), 1)
    load.find_room({Flow(4, "a"): 3})
    assert +load.room == {Flow(4, "a"): 1}


FLOWS = st.builds(Flow, st.sampled_from([0, 5, 10]), st.sampled_from("abc"))


@given(st.sampled_from([1, 4, 64]), st.lists(st.dictionaries(FLOWS, st.integers(1, 300), max_size=4), max_size=5))
def test_every_key_gets_in_and_a_worker_is_filled_but_not_without_bound(slots, rounds):
    load, waiting = Load("w", 2 * slots), Counter()
    held = Counter()
    for arrivals in rounds:
        waiting.update(arrivals)
        load.find_room(+waiting)
        for flow, room in (+load.room).items():
            assert room <= waiting[flow]
            load.add(flow, 1, room)
            waiting[flow], held[flow] = waiting[flow] - room, held[flow] + room
        assert min(slots, (held + waiting).total()) <= held.total() <= 2 * slots + (slots + 1) * len(held)
        if slots > 1:
            assert {flow.owner for flow in +held} == {flow.owner for flow in held + waiting}
