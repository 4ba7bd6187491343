"""Child processes that restart when they die, and never outlive their parent."""

import math
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from inferq_shared.process import start_reaper

# -P keeps files in the current folder from shadowing libraries.
PYTHON_MODULE = [sys.executable, "-P", "-m"]
_FIRST_DELAY_S = 0.5
_LONGEST_DELAY_S = 8
_STABLE_AFTER_S = 30

Process = subprocess.Popen[bytes]


class Child:
    def __init__(self, name: str, spawn: Callable[[], Process]) -> None:
        self._name = name
        self._spawn = spawn
        self._delay_s = _FIRST_DELAY_S
        self._restart_at: float | None = None
        self.process, self._started_at = spawn(), time.monotonic()

    def restart_if_dead(self, longest_delay_s: float = math.inf) -> None:
        """Acts on the last `process.poll()`, so that the owner sees every death before the process is replaced."""
        now = time.monotonic()
        if self._restart_at is None and (status := self.process.returncode) is not None:
            if now - self._started_at > _STABLE_AFTER_S:
                self._delay_s = _FIRST_DELAY_S
            self._delay_s = min(self._delay_s, longest_delay_s, _LONGEST_DELAY_S)
            print(f"{self._name} ended with status {status}. Restarting in {self._delay_s:g} s.", file=sys.stderr)
            self._restart_at = now + self._delay_s
            self._delay_s = 2 * self._delay_s
        elif self._restart_at is not None and now >= self._restart_at:
            self.process, self._started_at, self._restart_at = self._spawn(), now, None


class ProcessGroup:
    def __init__(self, environment: dict[str, str], stop_timeout_s: float) -> None:
        self.stop_timeout_s = stop_timeout_s
        self._environment = environment
        self._services: list[Child] = []
        self._processes: list[Process] = []
        self._reaper = start_reaper()

    def start(self, name: str, spawn: Callable[[], Process]) -> Child:
        """A child that `restart_services` keeps running."""
        self._services.append(Child(name, spawn))
        return self._services[-1]

    def spawn(self, command: list[str], **default_variables: str) -> Process:
        process = subprocess.Popen(
            command, env=default_variables | self._environment, stdin=subprocess.DEVNULL, process_group=self._reaper.pid
        )
        self._processes = [*(other for other in self._processes if other.returncode is None), process]
        return process

    def restart_services(self) -> None:
        for child in self._services:
            child.process.poll()
            child.restart_if_dead()

    def stop(self, *, last: Sequence[Child] = ()) -> None:
        """Ask the processes to end, those in `last` afterwards and in turn, and kill any that are slow about it."""
        deadline = time.monotonic() + self.stop_timeout_s
        final = [child.process for child in last]
        for stage in ([process for process in self._processes if process not in final], *([p] for p in final)):
            for process in stage:
                process.terminate()
            for process in stage:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(max(0, deadline - time.monotonic()))
        self._reaper.communicate()
