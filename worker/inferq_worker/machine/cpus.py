"""The cores that a worker may use."""

import os
import time
from collections.abc import Collection
from fractions import Fraction
from pathlib import Path

import psutil

from inferq_shared.errors import InferqError
from inferq_worker.machine.cgroups import CGROUP, read_limit


def allowed_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def usable_cores(cgroup: Path = CGROUP) -> int:
    """More threads than this make each other wait, which is many times slower than using fewer."""
    cores = min(len(allowed_cpus()), psutil.cpu_count(logical=False) or 1)
    quota = read_limit(cgroup / "cpu.max") or read_limit(
        cgroup / "cpu/cpu.cfs_quota_us", cgroup / "cpu/cpu.cfs_period_us"
    )
    return max(1, min(cores, quota[0] // quota[1])) if quota else cores


def divide_cores(cores: int, mine: Collection[int], neighbours: Collection[Collection[int]]) -> int:
    """This worker's part of `cores`, when each CPU is shared evenly among the workers that may run on it."""
    part = sum(Fraction(1, 1 + sum(cpu in theirs for theirs in neighbours)) for cpu in mine)
    return max(1, cores * part // len(mine))


def pin_to(cpus: list[int]) -> None:
    if not hasattr(os, "sched_setaffinity"):
        raise InferqError("This system cannot pin a process to cores. Remove the setting `cpus`.")
    if not set(cpus) <= set(allowed_cpus()):
        raise InferqError(f"`cpus` asks for {cpus}, but the cores here are {allowed_cpus()}.")
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, cpus)


class SpareCpus:
    """How many of these CPUs other programs leave free. A thread that must share one holds up all the rest."""

    _WINDOW_S = 0.5

    def __init__(self, cpus: list[int]) -> None:
        self._cpus = cpus
        self._count = len(cpus)
        self._began: tuple[float, float] | None = None

    def count(self) -> int:
        now = time.monotonic()
        if self._began is None or now - self._began[0] >= self._WINDOW_S:
            times = [cpu for index, cpu in enumerate(psutil.cpu_times(percpu=True)) if index in self._cpus]
            others_s = sum(cpu.user + cpu.system for cpu in times) - time.process_time()
            if self._began:
                self._count = max(1, round(len(self._cpus) - (others_s - self._began[1]) / (now - self._began[0])))
            self._began = now, others_s
        return self._count

    def reset(self) -> None:
        """What others do while this process is idle says little about the time when it next works."""
        self._began, self._count = None, len(self._cpus)
