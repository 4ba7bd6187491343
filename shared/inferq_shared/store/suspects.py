"""Finds the job that takes its workers down, by bisection.

One crash proves nothing. After a job's second it is a suspect, and runs among at most `group_limit` suspects. Each
further crash halves that for the suspects that had started. At 1 the job runs alone, and only then can it fail.
"""

from collections.abc import Sequence
from typing import NamedTuple

# A job fails once this many workers have died while it ran alone.
MAX_SOLO_CRASHES = 3
# A lease that ends while the whole installation is down is no crash. But a job could be what takes a whole container
# down, so this many in a row count as one.
_LOST_LEASES_A_CRASH = 5


class Suspicion(NamedTuple):
    lost_leases: int = 0
    crashes: int = 0
    group_limit: int | None = None
    suspect_started: bool = False
    solo_crashes: int = 0


def after_loss(held: Sequence[Suspicion], crashed: bool) -> list[Suspicion]:
    """Takes the jobs that one worker held when it was lost."""
    alone = any(job.suspect_started and job.group_limit == 1 for job in held)
    ran = [job.suspect_started or not (job.group_limit or alone) for job in held]
    blamed = [r and (crashed or job.lost_leases + 1 >= _LOST_LEASES_A_CRASH) for job, r in zip(held, ran, strict=True)]
    suspects = sum(b and job.crashes > 0 for job, b in zip(held, blamed, strict=True))
    return [
        _blame(job, suspects) if b else job._replace(lost_leases=job.lost_leases + r, suspect_started=False)
        for job, r, b in zip(held, ran, blamed, strict=True)
    ]


def _blame(job: Suspicion, suspects: int) -> Suspicion:
    limit = (min(suspects, job.group_limit or suspects) + 1) // 2 if job.crashes else None
    return Suspicion(0, job.crashes + 1, limit, False, job.solo_crashes + (job.group_limit == 1))
