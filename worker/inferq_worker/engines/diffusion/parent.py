"""The worker's handle on the process that holds the model. The library cannot be interrupted, only killed."""

import subprocess
import sys
from collections.abc import Generator, Sequence
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from inferq_shared.errors import InferqError, describe_exit
from inferq_worker.engines.diffusion.native import SAMPLERS
from inferq_worker.image.model import Drawing, Family, Progress

_CHILD = "inferq_worker.engines.diffusion.child"
_POLL_INTERVAL_S = 0.1


class ModelInChild:
    device: str
    family: Family
    samplers: Sequence[str] = tuple(SAMPLERS)

    def __init__(self, files: dict[str, Path], model_name: str, threads: int, options: dict[str, bool]) -> None:
        self._arguments = files, model_name, threads, options
        self.device, self.family = self._start()

    def revive(self) -> None:
        # A process that is still dying, which takes a large one a while, has no exit status yet.
        if isinstance(self._exchange("ping", wait_s=None), InferqError):
            self.stop()
            self._start()

    def draw(self, drawing: Drawing) -> Generator[Progress | list[bytes] | None, None, None]:
        report = self._exchange(drawing)
        try:
            while not isinstance(report, list | InferqError):
                yield report
                report = self._exchange()
        except GeneratorExit:
            self.stop()
            raise
        if isinstance(report, InferqError):
            raise report
        yield report

    def stop(self) -> None:
        self._process.kill()
        with self._process, self._connection:
            self._process.wait()

    def _start(self) -> tuple[str, Family]:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", _CHILD, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                # Never written to: the child exits when this closes.
                stdin=subprocess.PIPE,
                # The library draws progress bars there.
                stdout=subprocess.DEVNULL,
            )
        loaded: tuple[str, Family] | InferqError = self._exchange(self._arguments, wait_s=None)
        if isinstance(loaded, InferqError):
            self.stop()
            raise loaded
        return loaded

    def _exchange(self, message: object = None, wait_s: float | None = _POLL_INTERVAL_S) -> Any:
        """Send the message, if any. Returns the child's next one, None after `wait_s`, or an error if it has died."""
        try:
            if message is not None:
                self._connection.send(message)
            return self._connection.recv() if self._connection.poll(wait_s) else None
        except (EOFError, OSError):
            return InferqError(f"The model's process {describe_exit(self._process.wait())}.", "engine_error")
