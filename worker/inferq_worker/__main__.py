import logging
import os
import signal
import socket
import sys
import threading
import time
from concurrent.futures import Future

from inferq_shared.broker import connect_redis
from inferq_shared.errors import InferqError, describe
from inferq_shared.process import run_process, settle_in
from inferq_shared.settings import Settings, inherited_settings
from inferq_shared.store.database import Database, open_database
from inferq_shared.store.workers import Worker
from inferq_worker.consumer import consume
from inferq_worker.engines.base import TextModel
from inferq_worker.hardware import keep_freed_memory
from inferq_worker.image.runner import ImageRunner
from inferq_worker.leases import Leases
from inferq_worker.placement import load_in_place
from inferq_worker.publisher import Publisher
from inferq_worker.reuse import Reuse
from inferq_worker.runner import Runner
from inferq_worker.task import Task
from inferq_worker.text.runner import TextRunner
from inferq_worker.watchdog import Watchdog

log = logging.getLogger("inferq_worker")


def main(name: str, replica: int, worker_id: str) -> None:
    keep_freed_memory()
    settings = inherited_settings()
    redis = connect_redis(settings.broker_url)
    publisher = Publisher(redis)
    details = {"host": socket.gethostname(), "pid": os.getpid(), "device": None, "cpus": None, "error": None}
    worker = Worker(worker_id, name, "loading", 2 * settings.models[name].slots, details)
    database = _wait_for_database(settings)
    leases = Leases(database, worker, settings.lease_s, publisher.publish)
    leases.start(redis)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    loaded: Future[Runner] = Future()
    threading.Thread(
        target=_host_model, args=(settings, worker, replica, publisher, loaded), name="engine", daemon=True
    ).start()
    try:
        if error := loaded.exception():
            reason = str(error) if isinstance(error, InferqError) else describe(error)
            log.error("Could not load the model. %s", reason)
            # Stay, so that the reason stays in /v1/models and the model's jobs end with it.
            leases.set_state("failed", error=reason)
            signal.pause()
        else:
            runner = loaded.result()
            settle_in()
            task = Task(
                leases, runner, Reuse(database, runner, settings.reuse_answers_s), redis, settings.hang_timeout_s
            )
            consume(settings.broker_url, worker, leases, task, settings.drain_s)
    except KeyboardInterrupt:
        pass
    leases.set_state("stopped")
    # The engine's thread may be inside native code, which does not survive the interpreter's shutdown.
    os._exit(0)


def _wait_for_database(settings: Settings) -> Database:
    """Exiting would look like a model that cannot load, and fail its queue."""
    while True:
        try:
            return open_database(settings)
        except InferqError as error:
            if error.code != "unavailable":
                raise
            log.warning("%s", error)
            time.sleep(1)


def _host_model(settings: Settings, worker: Worker, replica: int, publisher: Publisher, loaded: Future[Runner]) -> None:
    """Load and run the model on one thread: OpenMP keeps a pool of threads for each thread that calls it."""
    model_settings = settings.models[worker.model]
    try:
        model, cores = load_in_place(settings, worker, replica)
        runner: Runner = (
            TextRunner(model, model_settings, publisher.publish, settings.allowed_networks)
            if isinstance(model, TextModel)
            else ImageRunner(model, model_settings, publisher.publish)
        )
    except Exception as error:
        loaded.set_exception(error)
        return
    worker.details |= {"kinds": runner.kinds}
    loaded.set_result(runner)
    try:
        runner.run_forever(cores, Watchdog(settings.hang_timeout_s))
    finally:
        log.exception("The engine is broken. This worker exits, and its jobs will run again.")
        os._exit(1)


if __name__ == "__main__":
    run_process(sys.argv[1], lambda: main(sys.argv[1], int(sys.argv[2]), sys.argv[3]))
