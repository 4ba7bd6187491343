"""Compiled CPU kernels. Everything that uses one has a portable way too, and imports it only if `usable`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pkgutil import resolve_name

from inferq_shared.errors import describe

log = logging.getLogger(__name__)

exact: ContextVar[bool] = ContextVar("exact", default=False)


@contextmanager
def exactly() -> Iterator[None]:
    """For comparing two ways to run a model: products on 16-bit weights are as exact as float32's, at half the speed.

    The noise of rounding would hide a small difference of design, and now and then send a token to another expert.
    """
    token = exact.set(True)
    try:
        yield
    finally:
        exact.reset(token)


@cache
def usable(name: str) -> bool:
    """Whether this module of kernels compiles here, and passes its test."""
    try:
        resolve_name(f"{__name__}.checks:check_{name}")()
    except Exception as error:
        log.warning("The %s kernels are not used, so this model is slower than it could be: %s", name, describe(error))
        return False
    return True
