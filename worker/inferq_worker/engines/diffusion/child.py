"""The process that holds the model. Its argument is the file descriptor of its connection to the worker."""

import os
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

from inferq_shared.errors import InferqError
from inferq_worker.engines.diffusion.native import NativeModel


def main(connection: Connection) -> None:
    # Ctrl-C and service managers signal every process. Dying first would fail a job that the worker hands back.
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.SIG_IGN)
    threading.Thread(target=_exit_with_the_worker, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        _serve(connection)


def _exit_with_the_worker() -> None:
    """The kernel closes the worker's end however it dies. This thread runs meanwhile, since ctypes frees the GIL."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def _serve(connection: Connection) -> None:
    try:
        model = NativeModel(*connection.recv())
    except InferqError as error:
        connection.send(error)
        return
    connection.send((model.device, model.family))
    while True:
        message = connection.recv()
        try:
            connection.send("pong" if message == "ping" else model.draw(message, connection.send))
        except InferqError as error:
            connection.send(error)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
