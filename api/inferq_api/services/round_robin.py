"""Runs long tasks a step at a time on one thread, in turns among keys, and then among each key's tasks."""

import logging
import time
from collections.abc import Callable, Generator
from typing import NamedTuple

from inferq_shared.errors import InferqError, reason_for
from inferq_shared.process import Loop

log = logging.getLogger(__name__)

_LOOK_INTERVAL_S = 5
_RETRY_AFTER_S = 2

Steps = Generator[object, None, None]


class Task(NamedTuple):
    owner: str
    # It does nothing until its first step.
    steps: Steps


class RoundRobin:
    def __init__(self, name: str, find_tasks: Callable[[], dict[str, Task]]) -> None:
        """`find_tasks` gives all that is to be done, by name. A task that it no longer gives is closed."""
        self._find_tasks = find_tasks
        # Each in the order of their turns.
        self._tasks: dict[str, dict[str, Steps]] = {}
        self._look_at = 0.0
        self._failures: dict[str, tuple[float, str]] = {}
        self._loop = Loop(name, self._step, _RETRY_AFTER_S)
        self.start, self.stop = self._loop.start, self._loop.stop

    def wake(self) -> None:
        self._look_at = 0
        self._loop.wake()

    def _step(self) -> None:
        if not self._tasks or time.monotonic() >= self._look_at:
            self._look_at = time.monotonic() + _LOOK_INTERVAL_S
            self._look()
        if not self._tasks:
            return
        owner = next(iter(self._tasks))
        own = self._tasks.pop(owner)
        name = next(iter(own))
        if self._advance(name, steps := own.pop(name)):
            own[name] = steps
        if own:
            self._tasks[owner] = own
        self._loop.wake()

    def _look(self) -> None:
        found = self._find_tasks()
        self._failures = {name: failure for name, failure in self._failures.items() if name in found}
        for own in self._tasks.values():
            for name in own.keys() - found.keys():
                own.pop(name).close()
        for name, (owner, steps) in found.items():
            if time.monotonic() >= self._failures.get(name, (0, ""))[0]:
                self._tasks.setdefault(owner, {}).setdefault(name, steps)
        self._tasks = {owner: own for owner, own in self._tasks.items() if own}

    def _advance(self, name: str, steps: Steps) -> bool:
        """False once the task is over. One that fails begins again later."""
        try:
            next(steps)
        except StopIteration:
            return False
        except Exception as error:
            if self._failures.get(name, (0, ""))[1] != (reason := reason_for(error)):
                unforeseen = not isinstance(error, InferqError)
                log.warning("Could not %s. It will be tried again. %s", name, reason, exc_info=unforeseen)
            self._failures[name] = time.monotonic() + _RETRY_AFTER_S, reason
            return False
        return True
