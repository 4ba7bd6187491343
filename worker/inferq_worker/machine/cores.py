"""Workers on one machine tell each other when they are busy, so that together they run one thread a core."""

import fcntl
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from inferq_worker.machine.cpus import SpareCpus, allowed_cpus, divide_cores, usable_cores


class Cores:
    """Each worker has a file that lists its CPUs and is named for its state. A lock on it shows that it lives."""

    def __init__(self, worker_id: str, folder: Path | None = None) -> None:
        # Off for a worker that computes on a GPU.
        self.needed = True
        self.set_threads: Callable[[int], None] | None = None
        self._cpus = allowed_cpus()
        self._cores = usable_cores()
        self._threads = 0
        self._spare = SpareCpus(self._cpus)
        self._folder = folder or Path(tempfile.gettempdir()) / f"inferq-cores-{os.getuid()}"
        self._path = self._folder / f"{worker_id}.new"
        self._register()
        self.mark_idle()
        # Reading clears away the files of workers that have ended.
        list(self._neighbours(".idle"))

    def mark_busy(self) -> None:
        """Call before each step."""
        if not self.needed:
            return
        self._rename(".busy")
        if self.set_threads:
            threads = divide_cores(self._cores, self._cpus, list(self._neighbours(".busy")))
            threads = min(threads, self._spare.count())
            if threads != self._threads:
                self._threads = threads
                self.set_threads(threads)

    def mark_idle(self) -> None:
        self._spare.reset()
        self._rename(".idle")

    def _register(self) -> None:
        # A temporary folder that is full, or being cleaned, must not end a worker.
        with suppress(OSError):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._file = self._path.open("wb", buffering=0)
            fcntl.flock(self._file, fcntl.LOCK_EX)
            self._file.write(json.dumps(self._cpus).encode())

    def _rename(self, state: str) -> None:
        if self._path.suffix != state:
            earlier, self._path = self._path, self._path.with_suffix(state)
            try:
                earlier.rename(self._path)
            except OSError:
                self._register()

    def _neighbours(self, state: str) -> Iterator[set[int]]:
        for path in self._folder.glob(f"*{state}"):
            if path != self._path:
                # The file may have been renamed since it was listed.
                with suppress(OSError, ValueError), path.open() as file:
                    try:
                        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    except BlockingIOError:
                        yield set(json.load(file))
                    else:
                        path.unlink()
