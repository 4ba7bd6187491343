"""A worker's share of the machine."""

import ctypes
import os
import platform
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from inferq_shared.errors import InferqError
from inferq_shared.settings import ModelSettings

CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Share:
    threads: int
    # What the KV cache may take in RAM unless `kv_cache_mb` says otherwise.
    cache_bytes: int


def take_share(model: ModelSettings, everyone: list[ModelSettings]) -> Share:
    """Pin this process, and size it. `everyone` is every model that is served here, this one included."""
    if model.cpus:
        _pin(model.cpus)
    on_these_cores = sum(other.replicas for other in everyone if other.cpus == model.cpus and not _on_gpu(other))
    threads = model.threads or max(1, usable_cores() // max(1, on_these_cores))
    return Share(threads, usable_memory_bytes() // 4 // sum(other.replicas for other in everyone))


def keep_freed_memory() -> None:
    """Call before any thread starts. glibc would return each step's tensors to the kernel and fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, arena_max = -1, -3, -8
        for option, value in {trim_threshold: 2**28, mmap_threshold: 2**25, arena_max: 1}.items():
            ctypes.CDLL(None).mallopt(option, value)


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


def _on_gpu(model: ModelSettings) -> bool:
    return (model.device or model.strategy or "").startswith("cuda")


def _pin(cpus: str) -> None:
    spans = [[int(end) for end in span.split("-")] for span in cpus.split(",")]
    wanted = {cpu for span in spans for cpu in range(span[0], span[-1] + 1)}
    if not hasattr(os, "sched_setaffinity"):
        raise InferqError("This system cannot pin a process to cores. Remove the setting `cpus`.")
    if not wanted or not wanted <= set(allowed_cpus()):
        raise InferqError(f"cpus = {cpus!r}, but the cores here are {allowed_cpus()}.")
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, wanted)
