"""The error for a model whose library is not installed."""

import sys

from inferq_shared.errors import InferqError


def needs_extra(reason: str, extra: str) -> InferqError:
    command = f"{sys.executable} -m pip install '.[{extra}]'"
    return InferqError(f"{reason} Install the extra [{extra}], in inferq's folder, with: {command}")
