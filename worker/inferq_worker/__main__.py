import gc
import logging
import os
import signal
import socket
import sys
import threading
from concurrent.futures import Future
from typing import Any

from tenacity import wait_fixed

from inferq_shared.errors import InferqError, reason_for
from inferq_shared.process import freeze_gc, run_process
from inferq_shared.redis.connection import connect_redis
from inferq_shared.retries import retrying
from inferq_shared.settings import Settings, inherited_settings
from inferq_shared.store.database import Database, open_database
from inferq_shared.store.workers import Worker, WorkerDetails
from inferq_worker.hosting import load_in_place
from inferq_worker.jobs.consumer import consume
from inferq_worker.jobs.leases import Leases
from inferq_worker.jobs.publisher import Publisher
from inferq_worker.jobs.reuse import Reuse
from inferq_worker.jobs.runner import RunContext, Runner
from inferq_worker.jobs.task import Task
from inferq_worker.machine.clock import start_clock
from inferq_worker.machine.memory import keep_freed_memory, return_freed_memory
from inferq_worker.machine.watchdog import Watchdog

log = logging.getLogger("inferq_worker")


def main(name: str, replica: int, worker_id: str) -> None:
    keep_freed_memory()
    # A model's libraries make millions of lasting objects as they are imported, and collecting among them is slow.
    gc.set_threshold(200_000)
    start_clock()
    settings = inherited_settings()
    redis = connect_redis(settings.broker_url)
    publisher = Publisher(redis)
    details: WorkerDetails = {
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "device": None,
        "cpus": None,
        "error": None,
    }
    worker = Worker(worker_id, name, "loading", 2 * settings.models[name].slots, details)
    database = _wait_for_database(settings)
    leases = Leases(database, worker, settings.lease_s, publisher.publish)
    leases.start(redis)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    loaded: Future[Runner[Any]] = Future()
    threading.Thread(
        target=_host_model, args=(settings, worker, replica, publisher, loaded), name="engine", daemon=True
    ).start()
    try:
        if error := loaded.exception():
            reason = worker.details["error"] = reason_for(error)
            log.error("Could not load the model. Its jobs wait while that is tried again. %s", reason)
            # The supervisor reads the reason, and then stops this process.
            leases.set_state("failed")
            signal.pause()
        else:
            runner = loaded.result()
            freeze_gc()
            return_freed_memory()
            task = Task(
                leases, runner, Reuse(database, runner, settings.reuse_answers_s), redis, settings.hang_timeout_s
            )
            consume(settings.broker_url, worker, leases, task.run, settings.drain_s)
    except KeyboardInterrupt:
        pass
    leases.set_state("stopped")
    # The engine's thread may be inside native code, which does not survive the interpreter's shutdown.
    os._exit(0)


def _wait_for_database(settings: Settings) -> Database:
    """Exiting would look like a model that cannot load."""
    return retrying(["unavailable"], wait_fixed(1), warning="Waiting for it.")(open_database, settings)


def _host_model(
    settings: Settings, worker: Worker, replica: int, publisher: Publisher, loaded: Future[Runner[Any]]
) -> None:
    """Load and run the model on one thread: OpenMP keeps a pool of threads for each thread that calls it."""
    try:
        runner, cores = load_in_place(settings, worker, replica)
    except Exception as error:
        loaded.set_exception(error)
        return
    loaded.set_result(runner)
    try:
        runner.run_forever(RunContext(publisher.publish, cores, Watchdog(settings.hang_timeout_s)))
    except InferqError as error:
        log.error("%s This worker exits, and its jobs will run again.", error)
    except BaseException:
        log.exception("The engine is broken. This worker exits, and its jobs will run again.")
    finally:
        os._exit(1)


if __name__ == "__main__":
    run_process(sys.argv[1], lambda: main(sys.argv[1], int(sys.argv[2]), sys.argv[3]))
