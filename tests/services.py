"""Redis, PostgreSQL and nginx servers that a test owns, and can break."""

import itertools
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import psycopg
import pytest
from redis import AuthenticationError, RedisError, ResponseError

from harness import free_port, until
from inferq_shared.redis.connection import connect_redis
from inferq_supervisor.redis_server import redis_command_in

# Debian keeps the server's programs off the PATH.
INITDB = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)


class RedisServer:
    def __init__(self, folder, *options):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/3"
        self.command = [
            *redis_command_in(folder),
            "--unixsocket",
            "",
            "--bind",
            "127.0.0.1",
            "--port",
            str(self.port),
            *map(str, options),
        ]
        self.client = connect_redis(self.url)

    def start(self):
        self.process = subprocess.Popen(self.command)
        until(self._answers)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        with suppress(RedisError):
            with suppress(AuthenticationError, ResponseError):
                self.client.ping()
            return True
        return False


class Postgres:
    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="inferq-postgres-"))
        self.port = free_port()
        self._names = itertools.count()
        # PostgreSQL will not run as root.
        self.user = "postgres" if os.geteuid() == 0 else None
        if self.user:
            shutil.chown(self.folder, self.user)
        self._run("initdb", "--username=inferq", "--auth=trust", "--encoding=UTF8", "--no-sync")

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k {self.folder}"
        self._run("pg_ctl", "start", "--wait", "--log", self.folder / "log", "--options", options)
        return self

    def crash(self):
        self._run("pg_ctl", "stop", "--wait", "--mode=immediate")

    def processes(self):
        main = psutil.Process(int((self.folder / "data/postmaster.pid").read_text().split()[0]))
        return [main, *main.children()]

    def remove(self):
        self.crash()
        shutil.rmtree(self.folder)

    def new_database(self):
        name, server = f"test{next(self._names)}", f"postgresql://inferq@127.0.0.1:{self.port}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{server}/{name}"

    def _run(self, program, *arguments):
        command = [Path(INITDB).with_name(program), "-D", self.folder / "data", *arguments]
        subprocess.run(command, user=self.user, cwd=self.folder, check=True, stdout=subprocess.DEVNULL)


@contextmanager
def nginx(folder, location):
    """A reverse proxy with nginx's defaults and this one location block. Gives its URL."""
    if not shutil.which("nginx"):
        pytest.skip("needs nginx")
    port = free_port()
    folders = " ".join(f"{name}_temp_path {folder};" for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    server = f"server {{ listen 127.0.0.1:{port}; {location} }}"
    config = f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {folders} {server} }}"
    (folder / "nginx.conf").write_text(config)
    with subprocess.Popen(["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            url = f"http://127.0.0.1:{port}"
            httpx.Client(transport=httpx.HTTPTransport(retries=5)).get(url)
            yield url
        finally:
            process.terminate()


@contextmanager
def pgbouncer(postgres, url):
    """A pooler in transaction mode, with fewer servers than inferq has connections. Gives the database's URL there."""
    if not (program := shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")):
        pytest.skip("needs PgBouncer")
    port, config = free_port(), postgres.folder / "pgbouncer.ini"
    config.write_text(
        f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=inferq\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
        f"listen_port = {port}\nunix_socket_dir =\nauth_type = any\npool_mode = transaction\ndefault_pool_size = 3\n"
    )
    with subprocess.Popen([program, "--quiet", config], user=postgres.user) as process:
        try:
            until(lambda: any(c.laddr.port == port for c in psutil.Process(process.pid).net_connections()))
            yield url.replace(str(postgres.port), str(port))
        finally:
            process.kill()
