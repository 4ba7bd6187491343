"""What inferq's processes all need: logging, background loops and a clean exit."""

import gc
import logging
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable

from inferq_shared.errors import InferqError, describe
from inferq_shared.stdio import drop_unwritable_output

log = logging.getLogger(__name__)


def run_process(name: str, main: Callable[[], None]) -> None:
    drop_unwritable_output()
    # A supervisor that is hung up on stops its children itself, in order.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    logging.basicConfig(level=logging.WARNING, format=f"%(asctime)s {name}: %(message)s", datefmt="%H:%M:%S")
    for package in ("inferq_api", "inferq_shared", "inferq_worker"):
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        main()
    except InferqError as error:
        sys.exit(f"inferq: {error}")


def start_reaper() -> subprocess.Popen[bytes]:
    """A shell for children to join the process group of, so that they never outlive this process.

    Its input closes however this process ends, even by kill -9, and it then kills the group. Being outside the
    terminal's group, the children do not see Ctrl-C.
    """
    command = ["/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -KILL 0"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0)


def freeze_gc() -> None:
    """Call after start-up. The collector would otherwise keep walking the libraries' objects, which never die."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


def log_failure(logger: logging.Logger, what: str, error: BaseException) -> None:
    """Where it failed, without the exception's message, which may quote a prompt. The job's error has that."""
    logger.error("%s: %s\n%s", what, type(error).__name__, "".join(traceback.format_tb(error.__traceback__)).rstrip())


class Loop:
    """Calls `work` on a thread of its own: when woken, and at least every `interval_s`. It outlives errors."""

    def __init__(self, name: str, work: Callable[[], object], interval_s: float) -> None:
        self._work = work
        self._interval_s = interval_s
        self._woken = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        self._stopping = True
        self.wake()
        self._thread.join(timeout=2)

    def _run(self) -> None:
        last_failure = None
        while not self._stopping:
            self._woken.clear()
            try:
                self._work()
                last_failure = None
            except Exception as error:
                # An outage fails every turn in the same way: say so once.
                if describe(error) != last_failure:
                    last_failure = describe(error)
                    log.warning("%s failed and will be tried again: %s", self._thread.name, last_failure)
            if not self._stopping:
                self._woken.wait(self._interval_s)
