"""Child processes that restart when they die, and never outlive their parent."""

import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass

_STOP_TIMEOUT_S = 15
_FIRST_DELAY_S = 0.5
_LONGEST_DELAY_S = 30
_STABLE_AFTER_S = 30


@dataclass
class Child:
    name: str
    command: list[str]
    process: subprocess.Popen[bytes]
    started_at: float
    delay_s: float = _FIRST_DELAY_S
    restart_at: float | None = None


class Supervisor:
    def __init__(self, environment: dict[str, str]) -> None:
        self._environment = environment
        self._children: list[Child] = []
        # The children join this shell's process group. Its input closes however this process ends, even by
        # kill -9, and it then kills the group. Being outside the terminal's group, they do not see Ctrl-C.
        self._reaper = subprocess.Popen(
            ["/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -KILL 0"], stdin=subprocess.PIPE, process_group=0
        )

    def start(self, name: str, command: list[str]) -> Child:
        child = Child(name, command, self._spawn(command), time.monotonic())
        self._children.append(child)
        return child

    def restart_the_dead(self) -> None:
        now = time.monotonic()
        for child in self._children:
            if child.restart_at is None and (status := child.process.poll()) is not None:
                if now - child.started_at > _STABLE_AFTER_S:
                    child.delay_s = _FIRST_DELAY_S
                print(f"{child.name} ended with status {status}. Restarting in {child.delay_s:g} s.", file=sys.stderr)
                child.restart_at = now + child.delay_s
                child.delay_s = min(2 * child.delay_s, _LONGEST_DELAY_S)
            elif child.restart_at is not None and now >= child.restart_at:
                child.process, child.started_at, child.restart_at = self._spawn(child.command), now, None

    def stop(self, last: Child | None) -> None:
        """Ask the children to end, `last` after the others, and kill any that are slow about it."""
        deadline = time.monotonic() + _STOP_TIMEOUT_S
        for stage in ([child for child in self._children if child is not last], [last] if last else []):
            for child in stage:
                child.process.terminate()
            for child in stage:
                with suppress(subprocess.TimeoutExpired):
                    child.process.wait(max(0, deadline - time.monotonic()))
        self._reaper.communicate()

    def _spawn(self, command: list[str]) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            command, env=self._environment, stdin=subprocess.DEVNULL, process_group=self._reaper.pid
        )
