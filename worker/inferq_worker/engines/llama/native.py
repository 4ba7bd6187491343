"""What every call into llama.cpp needs: the reason for a failure, and an owner for what it allocates."""

import ctypes
import logging
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import llama_cpp
from llama_cpp import mtmd_cpp
from llama_cpp._ggml import libggml

log = logging.getLogger(__name__)

# GGML_LOG_LEVEL_ERROR. The bindings' own table of levels is out of date.
_ERROR = 4
# GGML_BACKEND_DEVICE_TYPE_GPU. An integrated GPU, which has the host's memory, is of another type.
_GPU = 1
# A failed call returns only a null or a number. Its reason is in the log.
_errors: deque[str] = deque(maxlen=6)


def _receive(level: int, text: bytes, _: object) -> None:
    line = text.decode(errors="replace").strip()
    log.debug("%s", line)
    if level == _ERROR and line:
        _errors.append(line)


_callback = llama_cpp.llama_log_callback(_receive)


def start() -> None:
    llama_cpp.llama_log_set(_callback, None)
    mtmd_cpp.mtmd_helper_log_set(_callback, None)
    llama_cpp.llama_backend_init()
    _errors.clear()


def take_reason() -> str:
    """The errors that llama.cpp has logged since this was last called."""
    return "; ".join(_errors.popleft() for _ in range(len(_errors))) or "llama.cpp gave no reason"


def free_device_bytes(device_type: int = _GPU) -> int | None:
    """Of all such devices together, since llama.cpp spreads a model and its cache over them. None if there is none."""
    libggml.ggml_backend_dev_get.restype, libggml.ggml_backend_dev_count.restype = ctypes.c_void_p, ctypes.c_size_t
    found = []
    for index in range(libggml.ggml_backend_dev_count()):
        device = ctypes.c_void_p(libggml.ggml_backend_dev_get(ctypes.c_size_t(index)))
        if libggml.ggml_backend_dev_type(device) == device_type:
            free, total = ctypes.c_size_t(), ctypes.c_size_t()
            libggml.ggml_backend_dev_memory(device, ctypes.byref(free), ctypes.byref(total))
            found.append(free.value)
    return sum(found) if found else None


class Handle:
    """A pointer that is freed with its last reference, and before the handles that it `needs`."""

    def __init__(self, pointer: Any, free: Callable[[Any], None], *needs: "Handle") -> None:
        self.pointer = pointer
        # At exit another thread may still be using it.
        weakref.finalize(self, _release, free, pointer, needs).atexit = False


def _release(free: Callable[[Any], None], pointer: Any, _needs: tuple[Handle, ...]) -> None:
    free(pointer)
