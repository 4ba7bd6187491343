"""`inferq up`: Redis, the gateway and the workers on one machine. `inferq worker`: the workers alone."""

import signal
import socket
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from inferq_shared.errors import InferqError
from inferq_shared.redis.connection import require_usable
from inferq_shared.settings import Settings, require_safe_address
from inferq_shared.stdio import drop_unwritable_output
from inferq_shared.store import keys
from inferq_shared.store.database import Database, open_database
from inferq_supervisor.banner import print_if_ready
from inferq_supervisor.fleet import Fleet
from inferq_supervisor.processes import PYTHON_MODULE, Child, ProcessGroup
from inferq_supervisor.redis_server import PrivateRedis

_TICK_S = 0.2


def run(settings: Settings) -> None:
    with _until_stopped() as cleanup:
        # Migrate here, so that a database that will not open is one clear error and not a restart loop.
        database = open_database(settings)
        has_stored_keys = bool(database.read(keys.every))
        require_safe_address(settings, has_stored_keys)
        _require_free_port(settings)
        if not settings.database_url:
            cleanup.enter_context(_lock(settings.data_dir))
        redis = None
        if settings.redis_url:
            require_usable(settings.redis_url)
        else:
            redis = PrivateRedis(Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="inferq-"))))
            settings = settings.model_copy(update={"redis_url": redis.url})
        # The gateway stops after the workers, so that the answers that they finish still reach their callers.
        services: list[Child] = []
        processes, fleet = _start_fleet(settings, database, cleanup, stop_last=services)
        if redis:
            services.append(redis.start(processes))
        services.insert(0, processes.start("The gateway", lambda: processes.spawn([*PYTHON_MODULE, "inferq_api"])))
        print(f"Starting at {settings.gateway_url} with {', '.join(settings.models)}.", flush=True)
        ready, needs_key = False, has_stored_keys or bool(settings.api_key)
        while True:
            if redis:
                redis.restart_if_unreachable()
            processes.restart_services()
            fleet.reconcile()
            ready = ready or print_if_ready(settings, fleet.records(), needs_key)
            time.sleep(_TICK_S)


def run_worker(settings: Settings) -> None:
    with _until_stopped() as cleanup:
        require_usable(settings.broker_url)
        _, fleet = _start_fleet(settings, open_database(settings), cleanup)
        while True:
            fleet.reconcile()
            time.sleep(_TICK_S)


def _start_fleet(
    settings: Settings, database: Database, cleanup: ExitStack, stop_last: Sequence[Child] = ()
) -> tuple[ProcessGroup, Fleet]:
    processes = ProcessGroup(settings.as_environment(), stop_timeout_s=settings.drain_s + 10)
    fleet = Fleet(settings, database, processes)
    cleanup.callback(fleet.withdraw)
    cleanup.callback(processes.stop, last=stop_last)
    return processes, fleet


class _Stopped(KeyboardInterrupt):
    """If a plain one passes through `exec`, which libraries call, Python exits by SIGINT even though it is caught."""


@contextmanager
def _until_stopped() -> Iterator[ExitStack]:
    """Ctrl-C, SIGTERM and a hang-up each drain. A second Ctrl-C or SIGTERM stops at once."""

    def stop(*_: object) -> None:
        # A closing terminal often hangs up twice.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        raise _Stopped

    drop_unwritable_output()
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    for name in (signal.SIGINT, signal.SIGTERM, *(() if under_nohup else [signal.SIGHUP])):
        signal.signal(name, stop)
    with suppress(KeyboardInterrupt), ExitStack() as cleanup:
        yield cleanup


def _require_free_port(settings: Settings) -> None:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        socket.create_server((settings.host, settings.port), family=family).close()
    except OSError as error:
        raise InferqError(f"Cannot listen on port {settings.port}: {error.strerror}. --port sets another.") from None


def _lock(data_dir: Path) -> FileLock:
    lock = FileLock(data_dir / "up.lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise InferqError(f"Another `inferq up` is using {data_dir}. --data-dir sets another.") from None
    return lock
