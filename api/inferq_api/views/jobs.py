"""A job as callers see it."""

from dataclasses import replace

from inferq_shared.protocol.jobs import Job
from inferq_shared.protocol.kinds import KINDS


def for_sending(job: Job) -> Job:
    """Its result may be computed as it is written out, so it can be written only once, and not on the event loop."""
    return replace(job, result=KINDS[job.kind].for_sending(job.result)) if job.result else job
