from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from inferq_api.catalog import Catalog
from inferq_api.services.rescue import Rescue
from inferq_shared.errors import InferqError
from inferq_shared.ids import new_id
from inferq_shared.protocol.jobs import Outcome
from inferq_shared.protocol.responses.response import ResponseRecord
from inferq_shared.redis.broker import Broker
from inferq_shared.settings import Settings
from inferq_shared.store import batches, counters, files, jobs, pruning, queues, responses, schema, transitions
from inferq_shared.store.database import open_database
from inferq_shared.store.dialects import Lock
from inferq_shared.store.paging import Page
from inferq_shared.store.suspects import MAX_SOLO_CRASHES

ERROR = InferqError("no").to_json()


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, tmp_path):
    url = request.getfixturevalue("postgres").new_database() if request.param == "postgresql" else None
    database = open_database(Settings(data_dir=tmp_path, database_url=url))
    yield database
    database.engine.dispose()


def submit(database, model="m", owner="", **options):
    new = transitions.NewJob(new_id("job_"), owner, "chat", model, {"a": 1}, **options)
    return database.write(transitions.submit, [new])[0].id


def claim(database, job_id, lease_s=60):
    database.write(queues.assign, "m", {"w": [job_id]})
    return database.write(transitions.claim, [job_id], "w", lease_s)[0].job


def test_the_migrations_build_the_declared_schema(database):
    assert database.read(lambda c: compare_metadata(MigrationContext.configure(c), schema.metadata)) == []


def test_only_one_of_many_claims_succeeds(database):
    job_id, change = submit(database), partial(transitions.claim, worker_id="w", lease_s=60)
    database.write(queues.assign, "m", {"w": [job_id]})
    assert database.write(transitions.claim, [job_id], "another", 60) == [None]
    with ThreadPoolExecutor(8) as pool:
        claims = list(pool.map(lambda _: database.write_merged(Lock.OWN_JOBS, change, [job_id])[0], range(8)))
    assert [claim.request for claim in filter(None, claims)] == [{"a": 1}]


def test_an_attempt_that_lost_its_lease_can_neither_renew_nor_finish(database):
    job_id = submit(database)
    old = claim(database, job_id, lease_s=-1)
    database.write(transitions.requeue_expired)
    new = claim(database, job_id)
    assert database.write(transitions.renew, [(job_id, old.attempts)], 60) == set()
    assert database.write(transitions.finish, [Outcome(old, error=ERROR), Outcome(old)]) == [False] * 2
    assert database.write(transitions.finish, [Outcome(new, error=ERROR)] * 2) == [True, False]


def test_a_cancelled_job_stays_cancelled(database):
    job = claim(database, submit(database))
    database.write(transitions.cancel, job.id, "")
    assert database.write(transitions.finish, [Outcome(job, error=ERROR), Outcome(job)]) == [False] * 2
    assert database.read(jobs.get, job.id, "").status == "cancelled"


def test_only_crashes_while_running_alone_count_against_a_job(database):
    job_id = submit(database)
    for _ in range(2):
        claim(database, job_id, lease_s=-1)
        database.write(transitions.requeue_expired)
    for _ in range(MAX_SOLO_CRASHES):
        assert database.read(jobs.get, job_id, "").status == "queued"
        job = claim(database, job_id)
        database.write(transitions.mark_suspects_started, [(job_id, job.attempts)])
        database.write(transitions.finish, [Outcome(job)])
        claim(database, job_id, lease_s=-1)
        database.write(transitions.requeue_expired)
        database.write(transitions.mark_suspects_started, [(job_id, claim(database, job_id, lease_s=-1).attempts)])
        database.write(transitions.requeue_expired)
    job = database.read(jobs.get, job_id, "")
    assert (job.status, job.error["code"], job.attempts) == ("failed", "worker_lost", 2 + 3 * MAX_SOLO_CRASHES)


def test_a_change_that_raises_leaves_nothing_behind(database):
    job_id = submit(database)
    with pytest.raises(ZeroDivisionError):
        database.write(lambda connection: (transitions.cancel(connection, job_id, ""), 1 / 0))
    assert database.read(jobs.get, job_id, "").status == "queued"


def test_a_write_that_fails_spoils_none_committed_with_it(database):
    def write(n):
        if n % 2:
            return submit(database)
        with pytest.raises(InferqError):
            database.write(transitions.cancel, "missing", "")
        return None

    with ThreadPoolExecutor(16) as pool:
        job_ids = set(pool.map(write, range(64))) - {None}
    assert len(database.read(jobs.unfinished_among, job_ids)) == 32


def test_a_batch_that_another_gateway_has_begun_to_fill_is_not_refused(database):
    files.write(database, "file-1", "", "in", "batch", [b"x"])
    database.write(files.set_state, "file-1", "ready")
    batch = database.write(batches.create, batches.NewBatch("", "file-1", "/v1/completions"))
    line = transitions.Line("a", 0, "completion", "m", {})
    assert [database.write(batches.append_lines, batch, 0, [line]) for _ in range(2)] == [True, False]
    database.write(batches.refuse, batch.id, [ERROR])
    assert database.read(batches.get, batch.id, "").status == "validating"


def test_after_an_outage_living_workers_get_time_to_renew_but_only_once(database, redis_server):
    broker = Broker(redis_server.url)
    rescue, job_id = Rescue(database, broker, 6, print), submit(database)
    claim(database, job_id, lease_s=-1)
    rescue.run(Catalog({}, []))
    assert database.write(transitions.renew, [(job_id, 1)], -1) == {(job_id, 1)}
    rescue._checked_at -= 60
    rescue.run(Catalog({}, []))
    assert database.read(jobs.get, job_id, "").status == "queued"


def test_a_refused_line_is_counted_like_any_failed_job(database):
    files.write(database, "file-1", "", "in", "batch", [b"x"])
    database.write(files.set_state, "file-1", "ready")
    batch = database.write(batches.create, batches.NewBatch("", "file-1", "/v1/completions"))
    lines = [transitions.Line("a", 0, "completion", error=ERROR), transitions.Line("b", 1, "completion", "m", {})]
    database.write(batches.append_lines, batch, 0, lines)
    assert database.read(batches.get, batch.id, "").failed == 1
    assert sorted(database.read(counters.totals)) == [("", "error:invalid_request", 1), ("", "failed", 1)]


def test_every_flow_is_found_behind_however_long_a_backlog(database):
    counts = {(5, ""): 7, (5, "key_a"): 1, (5, "key_b"): 3, (9, ""): 2, (0, "key_b"): 4}
    job_ids = {
        flow: [submit(database, owner=flow[1], priority=flow[0]) for _ in range(n)] for flow, n in counts.items()
    }
    submit(database, model="other")
    found = database.read(queues.waiting_singles, "m", 3)
    assert {flow: [job.id for job in jobs] for flow, jobs in found.items()} == {
        f: ids[:3] for f, ids in job_ids.items()
    }
    assert database.read(queues.waiting_models) == ["m", "other"]


def test_submissions_that_share_a_commit_and_a_key_make_one_job(database):
    same = transitions.Idempotency("key", "body")
    new = [transitions.NewJob(new_id("job_"), owner, "chat", "m", {}, idempotency=same) for owner in "aab"]
    assert [job.id for job in database.write(transitions.submit, new)] == [new[0].id, new[0].id, new[2].id]


def test_an_expired_file_is_hidden_and_erased_once_no_batch_has_to_read_it(database):
    for file_id, lifetime_s in {"file-1": 3600, "file-2": 3600, "file-3": None}.items():
        files.write(database, file_id, "", "in", "batch", [b"x"], lifetime_s)
        database.write(files.publish, file_id)
    database.write(batches.create, batches.NewBatch("", "file-2", "/v1/completions"))
    assert database.read(files.garbage) == []
    database.write(
        lambda c: c.execute(schema.files.update().values(expires_at=schema.files.c.expires_at - 3601)).close()
    )
    assert database.read(files.garbage) == ["file-1"]
    assert [file.id for file in database.read(files.page, Page(9), "", None)[0]] == ["file-3"]


def test_a_response_that_is_not_to_be_stored_is_swept_up_a_while_after_it_ends(database, monkeypatch):
    recent = submit(database, response=ResponseRecord({}, None))
    database.write(transitions.cancel_all, [recent])
    assert database.write(pruning.remove_unstored, 0, 9) == 0
    monkeypatch.setattr(responses, "_UNSTORED_KEEP_S", -1)
    ended, running, stored = (submit(database, response=ResponseRecord({}, items)) for items in (None, None, []))
    database.write(transitions.cancel_all, [ended, stored])
    assert database.write(pruning.remove_unstored, 0, 9) == 1
    assert [database.read(responses.exists, job_id) for job_id in (ended, running, stored)] == [False, True, True]
