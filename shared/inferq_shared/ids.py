"""Ids that sort by creation time, so that an id is also a list cursor and a place in the queue."""

import secrets
import time


def new_id(prefix: str) -> str:
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


def first_id_at(prefix: str, unix_time: float) -> str:
    """Sorts after the ids that were made before this time."""
    return f"{prefix}{max(0, int(unix_time * 1e9)):016x}"


def line_job_id(batch_id: str, index: int) -> str:
    """The job id of a batch's line. The ids of one batch sort in input order."""
    return f"job_{batch_id.removeprefix('batch_')}{index:05x}"


def line_index(job_id: str) -> int:
    return int(job_id[-5:], 16)
