"""Puts a library's failure to read a folder in one line."""

import logging
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError

from inferq_shared.errors import InferqError

log = logging.getLogger(__name__)

# Some errors go on to list every class that transformers has.
_MAX_REASON_CHARS = 240


def first_line(error: Exception) -> str:
    text = InferqError.from_validation(error.errors()).message if isinstance(error, ValidationError) else str(error)
    # A line that ends in a colon only introduces the next.
    line = text.strip().replace(":\n", ": ").partition("\n")[0]
    return textwrap.shorten(line, _MAX_REASON_CHARS, placeholder="…").removesuffix(".")


@contextmanager
def reading(what: str) -> Iterator[None]:
    try:
        yield
    except InferqError:
        raise
    except Exception as error:
        log.debug("Could not read %s.", what, exc_info=True)
        raise InferqError(f"Could not read {what}. {type(error).__name__}: {first_line(error)}.") from None
