"""Retrying inferq's own errors, with tenacity."""

import logging
from collections.abc import Callable, Collection

from tenacity import RetryCallState, Retrying, retry_if_exception, stop_never

from inferq_shared.errors import InferqError

log = logging.getLogger(__name__)


def retrying(
    codes: Collection[str],
    wait: Callable[[RetryCallState], float],
    stop: Callable[[RetryCallState], bool] = stop_never,
    warning: str | None = None,
) -> Retrying:
    """Tries again after an error with one of these codes. The first such error is logged with `warning`."""

    def warn(state: RetryCallState) -> None:
        if warning and state.attempt_number == 1 and state.outcome:
            log.warning("%s %s", state.outcome.exception(), warning)

    transient = retry_if_exception(lambda error: isinstance(error, InferqError) and error.code in codes)
    return Retrying(retry=transient, wait=wait, stop=stop, before_sleep=warn, reraise=True)
