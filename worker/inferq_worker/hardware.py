"""A worker's share of the machine."""

import ctypes
import os
import platform
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import psutil

from inferq_shared.errors import InferqError
from inferq_shared.settings import ModelSettings, Settings

CGROUP = Path("/sys/fs/cgroup")
_VISIBLE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Share:
    threads: int
    # What the KV cache may take in RAM unless `kv_cache_mb` says otherwise.
    cache_bytes: int


def take_share(settings: Settings, name: str, replica: int) -> Share:
    """Pin this process to the replica's cores, and size it for the case that all its neighbours are busy."""
    model = settings.models[name]
    everywhere = allowed_cpus()
    if cpus := model.cpus_of(replica):
        _pin(cpus)
    others = [(key, other, index) for key, other in settings.models.items() for index in range(other.replicas)]
    others.remove((name, model, replica))
    neighbours = [other.cpus_of(index) or everywhere for _, other, index in others if not on_gpu(other, index)]
    threads = model.threads or divide_cores(usable_cores(), cpus or everywhere, neighbours)
    memory_bytes = usable_memory_bytes()
    if settings.memory_budget_mb:
        memory_bytes = min(memory_bytes, settings.memory_budget_mb * 2**20)
    return Share(threads, memory_bytes // 4 // (1 + len(others)))


def divide_cores(cores: int, mine: Collection[int], neighbours: Collection[Collection[int]]) -> int:
    """This worker's part of `cores`, when each CPU is shared evenly among the workers that may run on it."""
    part = sum(Fraction(1, 1 + sum(cpu in theirs for theirs in neighbours)) for cpu in mine)
    return max(1, cores * part // len(mine))


def take_device(model: ModelSettings, replica: int) -> ModelSettings:
    """Hide every GPU but the replica's. Call before a model library loads, and give it the settings returned."""
    device = model.named_device(replica)
    kind, _, index = (device or "").partition(":")
    strategy_device, _, precision = (model.strategy or "").partition(" ")
    seen = {"device": model.device_of(replica)}
    if kind == "cpu":
        os.environ[_VISIBLE] = ""
    # A strategy that names another device is left for the engine to refuse.
    elif index and strategy_device in ("", "cuda", device):
        if (visible := os.getenv(_VISIBLE)) is not None:
            gpus = visible.split(",") if visible else []
            if int(index) >= len(gpus):
                raise InferqError(f"There is no {device}: {_VISIBLE} is {visible!r}.")
            index = gpus[int(index)].strip()
        os.environ[_VISIBLE] = index
        seen = {"device": "cuda:0", "strategy": model.strategy and f"cuda:0 {precision}"}
    return model.model_copy(update=seen)


def missing_gpu(device: object, count: int) -> InferqError:
    among = f" with {_VISIBLE}={os.environ[_VISIBLE]}" if _VISIBLE in os.environ else ""
    return InferqError(f"There is no {device}{among}: torch sees {count} GPUs.")


def on_gpu(model: ModelSettings, replica: int) -> bool:
    return (model.named_device(replica) or "").startswith("cuda")


def keep_freed_memory() -> None:
    """Call before any thread starts. glibc would return each step's tensors to the kernel and fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, arena_max = -1, -3, -8
        for option, value in {trim_threshold: 2**28, mmap_threshold: 2**25, arena_max: 1}.items():
            ctypes.CDLL(None).mallopt(option, value)


def return_freed_memory() -> None:
    """Loading frees more than any step will need."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def allowed_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def usable_cores(cgroup: Path = CGROUP) -> int:
    """More threads than this make each other wait, which is many times slower than using fewer."""
    cores = min(len(allowed_cpus()), psutil.cpu_count(logical=False) or 1)
    quota = _numbers(cgroup / "cpu.max") or _numbers(cgroup / "cpu/cpu.cfs_quota_us", cgroup / "cpu/cpu.cfs_period_us")
    return max(1, min(cores, quota[0] // quota[1])) if quota else cores


def usable_memory_bytes(cgroup: Path = CGROUP) -> int:
    limit = _numbers(cgroup / "memory.max") or _numbers(cgroup / "memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().available, *limit])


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

    def interrupt(self) -> None:
        """What others do while this process is idle says little about the time when it next works."""
        self._began, self._count = None, len(self._cpus)


def resident_bytes() -> int:
    """This process's memory and its children's, since an image model lives in a child."""
    total = 0
    for process in (psutil.Process(), *psutil.Process().children()):
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def _numbers(*paths: Path) -> list[int]:
    """The numbers in cgroup files, or none where there is no limit, which is written "max" or -1."""
    words = [word for path in paths if path.exists() for word in path.read_text().split()]
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def _pin(cpus: list[int]) -> None:
    if not hasattr(os, "sched_setaffinity"):
        raise InferqError("This system cannot pin a process to cores. Remove the setting `cpus`.")
    if not set(cpus) <= set(allowed_cpus()):
        raise InferqError(f"`cpus` asks for {cpus}, but the cores here are {allowed_cpus()}.")
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, cpus)
