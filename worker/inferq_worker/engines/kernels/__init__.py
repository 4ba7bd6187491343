"""Compiled CPU kernels. Everything that uses one has a portable way too, and imports it only if `usable`."""

import logging
from functools import cache
from pkgutil import resolve_name

from inferq_shared.errors import describe

log = logging.getLogger(__name__)


@cache
def usable(name: str) -> bool:
    """Whether this module of kernels compiles here, and passes its test."""
    try:
        resolve_name(f"{__name__}.checks:check_{name}")()
    except Exception as error:
        log.warning("The %s kernels are not used, so this model is slower than it could be: %s", name, describe(error))
        return False
    return True
