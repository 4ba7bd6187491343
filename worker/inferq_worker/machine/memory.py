"""A worker's RAM: how much there is, how much it holds, and how its allocator behaves."""

import ctypes
import platform
from contextlib import suppress
from pathlib import Path

import psutil

from inferq_worker.machine.cgroups import CGROUP, read_limit


def usable_memory_bytes(cgroup: Path = CGROUP) -> int:
    limit = read_limit(cgroup / "memory.max") or read_limit(cgroup / "memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().available, *limit])


def resident_bytes() -> int:
    """This process's memory and its children's, since an image model or a server lives in a child."""
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total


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
