"""One of a model's workers, from its first start until it is stopped or cannot load."""

import math
import sys
import time
from collections.abc import Mapping

from inferq_shared.errors import describe_exit
from inferq_shared.ids import new_id
from inferq_shared.store.workers import Worker
from inferq_supervisor.processes import PYTHON_MODULE, Child, Process, ProcessGroup

MAX_LOAD_CRASHES = 3
# Finding the job that crashes a worker takes a dozen restarts.
_DELAY_AFTER_SERVING_S = 1


class Replica:
    def __init__(self, processes: ProcessGroup, model: str, index: int) -> None:
        self.index = index
        self.loaded = False
        self.error: str | None = None
        self._processes = processes
        self._model = model
        self._load_crashes = 0
        self._kill_at: float | None = None
        self._death_seen = self._has_loaded = False
        self._child = Child(f"A worker for {model}", self._spawn)

    @property
    def dead(self) -> bool:
        return self._child.process.returncode is not None

    @property
    def stopping(self) -> bool:
        return self._kill_at is not None

    def poll(self) -> bool:
        """True if the worker has just ended. Call before reading the rows, so that they hold its last report."""
        return not self.dead and self._child.process.poll() is not None

    @property
    def crashed(self) -> bool:
        return not self.stopping and bool(self._child.process.returncode)

    def observe(self, rows: Mapping[str, Worker]) -> None:
        if self.stopping or self.error or self._death_seen:
            return
        if row := rows.get(self.worker_id):
            self.loaded |= row.state == "ready"
            self.error = row.details.get("error")
        if self.loaded:
            self._load_crashes, self._has_loaded = 0, True
        elif self.dead and not self.error:
            self._load_crashes += 1
            if self._load_crashes == MAX_LOAD_CRASHES:
                ending = describe_exit(self._child.process.returncode)
                self.error = f"Its worker died while loading, {MAX_LOAD_CRASHES} times in a row. It {ending}."
                print(f"Could not load {self._model}. {self.error}", file=sys.stderr)
        if self.dead:
            self._death_seen, self.loaded = True, False

    def reconcile(self) -> None:
        if self.error:
            # A failed load may still hold memory.
            self.stop()
        if self._kill_at is None:
            self._child.restart_if_dead(_DELAY_AFTER_SERVING_S if self._has_loaded else math.inf)
        elif time.monotonic() > self._kill_at:
            self._child.process.kill()

    def stop(self) -> None:
        if not self.stopping:
            self._kill_at = time.monotonic() + self._processes.stop_timeout_s
            self._child.process.terminate()

    def _spawn(self) -> Process:
        self.worker_id, self.loaded, self._death_seen = new_id("worker_"), False, False
        command = [*PYTHON_MODULE, "inferq_worker", self._model, str(self.index), self.worker_id]
        # Huge pages for weights and the KV cache. glibc reads this only when a process starts.
        variables = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
        if not sys.stderr.isatty():
            # huggingface_hub's switch for showing a download's progress in a log too.
            variables |= {"TQDM_POSITION": "-1", "TQDM_MININTERVAL": "5"}
        return self._processes.spawn(command, **variables)
