"""`inferq up`: Redis, the gateway and the workers on one machine. `inferq worker`: the workers alone."""

import signal
import socket
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from inferq_shared.errors import InferqError
from inferq_shared.settings import Settings, require_safe_address
from inferq_shared.store import keys
from inferq_shared.store.database import open_database
from inferq_supervisor.banner import print_if_ready
from inferq_supervisor.fleet import Fleet
from inferq_supervisor.processes import PYTHON_MODULE, Child, ProcessGroup
from inferq_supervisor.redis_server import redis_command_in

_TICK_S = 0.2


def run(settings: Settings) -> None:
    _interrupt_on_sigterm()
    with suppress(KeyboardInterrupt), ExitStack() as cleanup:
        # Migrate here, so that a database that will not open is one clear error and not a restart loop.
        database = open_database(settings)
        has_stored_keys = bool(database.read(keys.every))
        require_safe_address(settings, has_stored_keys)
        _require_free_port(settings)
        if not settings.database_url:
            cleanup.enter_context(_lock(settings.data_dir))
        redis_command = None
        if not settings.redis_url:
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="inferq-")))
            redis_command = redis_command_in(folder)
            settings = settings.model_copy(update={"redis_url": f"unix://{folder / 'redis.sock'}"})
        processes = ProcessGroup(settings.as_environment(), _stop_timeout_s(settings))
        fleet = Fleet(settings, database, processes)
        cleanup.callback(fleet.withdraw)
        # The gateway stops after the workers, so that the answers that they finish still reach their callers.
        services: list[Child] = []
        cleanup.callback(processes.stop, last=services)
        if redis_command:
            services.append(processes.start("Redis", redis_command))
        services.insert(0, processes.start("The gateway", [*PYTHON_MODULE, "inferq_api"]))
        print(f"Starting at {settings.gateway_url} with {', '.join(settings.models)}.", flush=True)
        _supervise(processes, fleet, settings, needs_key=has_stored_keys or bool(settings.api_key))


def run_worker(settings: Settings) -> None:
    _interrupt_on_sigterm()
    with suppress(KeyboardInterrupt), ExitStack() as cleanup:
        processes = ProcessGroup(settings.as_environment(), _stop_timeout_s(settings))
        fleet = Fleet(settings, open_database(settings), processes)
        cleanup.callback(fleet.withdraw)
        cleanup.callback(processes.stop)
        while True:
            fleet.reconcile()
            time.sleep(_TICK_S)


def _stop_timeout_s(settings: Settings) -> float:
    """How long a process may take to end before it is killed."""
    return settings.drain_s + 10


def _interrupt_on_sigterm() -> None:
    for name in (signal.SIGINT, signal.SIGTERM):
        signal.signal(name, signal.default_int_handler)


def _supervise(processes: ProcessGroup, fleet: Fleet, settings: Settings, needs_key: bool) -> None:
    ready = False
    while True:
        processes.restart_services()
        fleet.reconcile()
        ready = ready or print_if_ready(settings, fleet.records(), needs_key)
        time.sleep(_TICK_S)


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
