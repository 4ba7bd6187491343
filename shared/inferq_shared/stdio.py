"""Standard streams that never raise and never block, so that losing the log stops no work."""

import io
import os
import select
import signal
import sys
from contextlib import suppress
from typing import Any, TextIO


class _LossyFile(io.FileIO):
    def write(self, data: Any) -> int:
        with suppress(OSError):
            # A pipe that is ready takes this much without waiting for its reader.
            if select.select([], [self], [], 0)[1]:
                return super().write(data[: select.PIPE_BUF]) or len(data)
        return len(data)


def drop_unwritable_output() -> None:
    """For a full disk, a closed terminal, or a reader that has gone or stalled."""
    # A terminal may stop a background process that writes to it.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    for name in ("stdout", "stderr"):
        if stream := getattr(sys, name):
            lossy = io.BufferedWriter(_LossyFile(_descriptor(stream), "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(lossy, stream.encoding, "backslashreplace", line_buffering=True))


def _descriptor(stream: TextIO) -> int:
    """Even a terminal that is ready can block. It is opened anew, so that the shell's stays blocking."""
    with suppress(OSError):
        return os.open(os.ttyname(stream.fileno()), os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
    return stream.fileno()
