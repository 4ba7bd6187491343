from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from inferq_api.catalog import Catalog
from inferq_api.services.outbox import Outbox
from inferq_api.services.rescue import Rescue
from inferq_shared.errors import InferqError
from inferq_shared.ids import new_id
from inferq_shared.protocol.jobs import Outcome
from inferq_shared.redis.broker import Broker
from inferq_shared.settings import Settings
from inferq_shared.store import batches, counters, files, jobs, schema
from inferq_shared.store.database import open_database

ERROR = InferqError("no").to_json()


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, tmp_path):
    url = request.getfixturevalue("postgres").new_database() if request.param == "postgresql" else None
    database = open_database(Settings(data_dir=tmp_path, database_url=url))
    yield database
    database.engine.dispose()


def submit(database):
    values = {"id": new_id("job_"), "kind": "chat", "model": "m", "priority": 5, "owner": ""}
    return database.write(jobs.submit, values, {"a": 1}, None)[0].id


def claim(database, job_id, lease_s=60):
    return database.write(jobs.claim, [job_id], lease_s)[0][0]


def test_the_migrations_build_the_declared_schema(database):
    assert database.read(lambda c: compare_metadata(MigrationContext.configure(c), schema.metadata)) == []


def test_only_one_of_many_claims_succeeds(database):
    job_id, change = submit(database), partial(jobs.claim, lease_s=60)
    with ThreadPoolExecutor(8) as pool:
        claims = list(pool.map(lambda _: database.write_merged(change, [job_id])[0], range(8)))
    assert [body for _, body in filter(None, claims)] == [{"a": 1}]


def test_an_attempt_that_lost_its_lease_can_neither_renew_nor_finish(database):
    job_id = submit(database)
    old = claim(database, job_id, lease_s=-1)
    database.write(jobs.requeue_expired)
    new = claim(database, job_id)
    assert database.write(jobs.renew, [(job_id, old.attempts)], 60) == set()
    assert database.write(jobs.finish, [Outcome(old, error=ERROR), Outcome(old)]) == [False] * 2
    assert database.write(jobs.finish, [Outcome(new, error=ERROR)] * 2) == [True, False]


def test_a_cancelled_job_stays_cancelled(database):
    job = claim(database, submit(database))
    database.write(jobs.cancel, job.id, "")
    assert database.write(jobs.finish, [Outcome(job, error=ERROR), Outcome(job)]) == [False] * 2
    assert database.read(jobs.get, job.id, "").status == "cancelled"


def test_only_leases_lost_while_running_alone_count_against_a_job(database):
    job_id = submit(database)
    for _ in range(jobs.MAX_CRASHES):
        assert database.read(jobs.get, job_id, "").status == "queued"
        database.write(jobs.mark_running_alone, job := claim(database, job_id))
        database.write(jobs.finish, [Outcome(job)])
        claim(database, job_id, lease_s=-1)
        database.write(jobs.requeue_expired)
        database.write(jobs.mark_running_alone, claim(database, job_id, lease_s=-1))
        database.write(jobs.requeue_expired)
    job = database.read(jobs.get, job_id, "")
    assert (job.status, job.error["code"], job.attempts) == ("failed", "worker_lost", 3 * jobs.MAX_CRASHES)


def test_a_change_that_raises_leaves_nothing_behind(database):
    job_id = submit(database)
    with pytest.raises(ZeroDivisionError):
        database.write(lambda connection: (jobs.cancel(connection, job_id, ""), 1 / 0))
    assert database.read(jobs.get, job_id, "").status == "queued"


def test_a_write_that_fails_spoils_none_committed_with_it(database):
    def write(n):
        if n % 2:
            return submit(database)
        with pytest.raises(InferqError):
            database.write(jobs.cancel, "missing", "")
        return None

    with ThreadPoolExecutor(16) as pool:
        job_ids = set(pool.map(write, range(64))) - {None}
    assert len(database.read(jobs.unfinished_among, job_ids)) == 32


def test_a_batch_that_another_gateway_has_begun_to_fill_is_not_refused(database):
    files.write(database, "file-1", "", "in", "batch", [b"x"])
    database.write(files.set_state, "file-1", "ready")
    batch = database.write(batches.create, batches.NewBatch("", "file-1", "/v1/completions"))
    line = jobs.Line("a", 0, "completion", "m", {})
    assert [database.write(batches.append_lines, batch, 0, [line]) for _ in range(2)] == [True, False]
    database.write(batches.refuse, batch.id, [ERROR])
    assert database.read(batches.get, batch.id, "").status == "validating"


def test_after_an_outage_living_workers_get_time_to_renew_but_only_once(database, redis_server):
    broker = Broker(redis_server.url)
    rescue, job_id = Rescue(database, broker, Outbox(broker)), submit(database)
    claim(database, job_id, lease_s=-1)
    rescue.run(Catalog({}, []))
    assert database.write(jobs.renew, [(job_id, 1)], -1) == {(job_id, 1)}
    rescue._checked_at -= 60
    rescue.run(Catalog({}, []))
    assert database.read(jobs.get, job_id, "").status == "queued"


def test_a_refused_line_is_counted_like_any_failed_job(database):
    files.write(database, "file-1", "", "in", "batch", [b"x"])
    database.write(files.set_state, "file-1", "ready")
    batch = database.write(batches.create, batches.NewBatch("", "file-1", "/v1/completions"))
    lines = [jobs.Line("a", 0, "completion", error=ERROR), jobs.Line("b", 1, "completion", "m", {})]
    database.write(batches.append_lines, batch, 0, lines)
    assert database.read(batches.get, batch.id, "").failed == 1
    assert sorted(database.read(counters.totals)) == [("", "error:invalid_request", 1), ("", "failed", 1)]
