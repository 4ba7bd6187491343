"""A response's id is its job's under another prefix. Each output item's id holds it too, so an item can be found."""

import re

from inferq_shared.protocol.responses.items import ID_PREFIXES

RESPONSE_PREFIX = "resp_"
_JOB_PREFIX = "job_"


def response_id_of(job_id: str) -> str:
    return RESPONSE_PREFIX + job_id.removeprefix(_JOB_PREFIX)


def job_id_of(response_id: str) -> str | None:
    """None for what cannot be a response's id."""
    found = re.fullmatch(f"{RESPONSE_PREFIX}([0-9a-f]{{1,64}})", response_id)
    return _JOB_PREFIX + found[1] if found else None


def output_item_id(job_id: str, item_type: str, index: int) -> str:
    return f"{ID_PREFIXES[item_type]}{job_id.removeprefix(_JOB_PREFIX)}_{index}"


def response_id_in(item_id: str) -> str:
    return RESPONSE_PREFIX + item_id.partition("_")[2].partition("_")[0]
