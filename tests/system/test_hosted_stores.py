"""PostgreSQL and Redis as people host them."""

import signal
import subprocess
import tempfile
from contextlib import ExitStack, suppress

import psycopg
import pytest
from redis import Redis, RedisError

from harness import content, free_port, inferq, line, text_of, until
from inferq_shared.errors import InferqError
from inferq_shared.redis.connection import require_usable
from inferq_shared.settings import Settings
from inferq_shared.store.database import open_database
from scripted import chat
from services import RedisServer, pgbouncer


@pytest.fixture
def new_redis(tmp_path):
    with ExitStack() as cleanup:

        def start(*options):
            cleanup.callback((server := RedisServer(tmp_path, *options).start()).kill)
            return server

        yield start


def assert_serves(stack):
    assert text_of(stack.events(stack.submit(chat("live")))) == "live"
    assert stack.run_batch([line(n, chat("x")) for n in range(200)]).request_counts.completed == 200


def test_it_runs_behind_pgbouncer_in_transaction_mode(new_stack, postgres):
    with pgbouncer(postgres, postgres.new_database()) as url:
        assert_serves(stack := new_stack(database_url=url).start())
        assert stack.http.delete(f"/v1/batches/{stack.openai.batches.list().data[0].id}").is_success
        stack.stop()
    assert "will be tried again" not in stack.log.read_text()


def test_a_database_urls_own_options_hold(postgres):
    with psycopg.connect(url := postgres.new_database(), autocommit=True) as connection:
        connection.execute("CREATE SCHEMA mine")
        database = open_database(Settings(database_url=f"{url}?options=-csearch_path%3Dmine&connect_timeout=77"))
        assert connection.execute("SELECT schemaname FROM pg_tables WHERE tablename = 'jobs'").fetchall() == [("mine",)]
    assert database.read(lambda c: c.connection.driver_connection.info.get_parameters()["connect_timeout"]) == "77"
    database.engine.dispose()


@pytest.mark.parametrize(
    "url",
    [
        "redis://:p%40ss@127.0.0.1:{port}?db=2&protocol=2&health_check_interval=30&decode_responses=true",
        "unix://{socket}?password=p%40ss&db=2",
    ],
)
def test_a_redis_url_means_what_it_means_to_redis_py(new_stack, new_redis, url):
    with tempfile.TemporaryDirectory() as folder:
        server = new_redis("--requirepass", "p@ss", "--unixsocket", socket := f"{folder}/s")
        assert_serves(new_stack(redis_url=url.format(port=server.port, socket=socket)).start())
    assert list(Redis(port=server.port, password="p@ss").info("keyspace")) == ["db2"]


@pytest.mark.parametrize("command", [["up"], ["api"], ["worker", "any"]], ids=lambda command: command[0])
def test_a_redis_cluster_is_refused_by_name_at_start(new_redis, tmp_path, command):
    server = new_redis("--cluster-enabled", "yes", "--cluster-port", free_port())
    url = server.url.removesuffix("/3") if command == ["up"] else server.url
    run = inferq(*command, cwd=tmp_path, INFERQ_REDIS_URL=url, INFERQ_PORT=str(free_port()))
    assert (run.returncode, "Redis cluster" in run.stderr, len(run.stderr.splitlines())) == (1, True, 1)


@pytest.mark.parametrize(
    ("url", "cause"), [("redis://127.0.0.1:1?dbb=1", "dbb"), ("sentinel://127.0.0.1:1", "SERVICE")]
)
def test_a_redis_url_that_could_never_work_is_named(url, cause):
    with pytest.raises(InferqError, match=cause):
        require_usable(url)


@pytest.mark.parametrize("failure", [signal.SIGKILL, signal.SIGSTOP], ids=lambda failure: failure.name)
def test_work_goes_on_after_a_sentinel_failover(new_stack, new_redis, tmp_path, gate, failure):
    master = new_redis("--repl-diskless-sync-delay", 0)
    replica = new_redis("--replicaof", "127.0.0.1", master.port)
    until(lambda: replica.client.info("replication")["master_link_status"] == "up")
    port, config = free_port(), tmp_path / "sentinel.conf"
    config.write_text(
        f"bind 127.0.0.1\nport {port}\nrequirepass secret\nlogfile /dev/null\n"
        f"sentinel monitor main 127.0.0.1 {master.port} 1\nsentinel down-after-milliseconds main 500\n"
    )

    def knows_the_replica():
        with suppress(RedisError):
            return [r["master-link-status"] for r in Redis(port=port, password="secret").sentinel_slaves("main")] == [
                "ok"
            ]

    def is_promoted_and_subscribed_to():
        # A promotion drops every client, this one too.
        with suppress(RedisError):
            return replica.client.role()[0] == b"master" and replica.client.pubsub_numsub("inferq:events")[0][1]

    with subprocess.Popen([master.command[0], config, "--sentinel"]) as sentinel:
        try:
            until(knows_the_replica)
            url = f"sentinel://127.0.0.1:{free_port()},127.0.0.1:{port}/main/3?sentinel_password=secret"
            stack = new_stack(redis_url=url).start()
            stack.wait_for_text(held := stack.submit(chat("a", {"wait": gate}, "b")))
            master.process.send_signal(failure)
            # Its text can only come live, through the new master.
            until(is_promoted_and_subscribed_to)
            stack.wait_for_text(later := stack.submit(chat("c", {"wait": gate})))
            gate.touch()
            assert [content(stack.ended(job_id)) for job_id in (held, later)] == ["ab", "c"]
        finally:
            sentinel.kill()
