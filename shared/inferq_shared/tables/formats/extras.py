"""The libraries that only some formats need."""

import sys
from importlib import import_module
from typing import Any

from inferq_shared.errors import InferqError


def import_extra(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError:
        command = f"{sys.executable} -m pip install '.[{extra}]'"
        raise InferqError(f"This needs the extra [{extra}]. Install it, in inferq's folder, with: {command}") from None
