"""How busy each model is, for the supervisors that load and unload it."""

import math
from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from inferq_shared.store import queues
from inferq_shared.store.schema import counters, jobs, now

_ENDINGS = counters.c.name.in_(("succeeded", "failed", "cancelled"))
_RUNNING = (
    select(jobs.c.model, now() - func.min(jobs.c.started_at), func.max(jobs.c.attempts))
    .where(jobs.c.status == "running")
    .group_by(jobs.c.model)
)


class ModelActivity(NamedTuple):
    unfinished: bool = False
    # How long the oldest running job has run. Infinite while a job runs that has been interrupted before.
    running_s: float = 0
    # How many jobs have ended. It shows a job that came and went between two readings.
    ended: float | None = None


def of_models(connection: Connection, models: Collection[str]) -> dict[str, ModelActivity]:
    if not models:
        return {}
    # Read in the order that a job moves, so that one that moves meanwhile is still seen.
    waiting = {*queues.waiting_models(connection), *queues.assigned_models(connection)}
    running = {model: age if tries == 1 else math.inf for model, age, tries in connection.execute(_RUNNING)}
    return {
        model: ModelActivity(
            model in waiting or model in running,
            running.get(model, 0),
            connection.scalar(select(func.sum(counters.c.total)).where(counters.c.model == model, _ENDINGS)),
        )
        for model in models
    }
