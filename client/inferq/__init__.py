"""The Python client and the command line."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from inferq_shared.errors import InferqError

if TYPE_CHECKING:
    from inferq.client import Client
    from inferq.job import Event, Job

__all__ = ["Client", "Event", "InferqError", "Job"]

# Imported on first use, so that `inferq --help` loads neither httpx nor pydantic.
_MODULES = {"Client": "inferq.client", "Event": "inferq.job", "Job": "inferq.job"}

# Hidden from type checkers, which would otherwise accept any name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'inferq' has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)
