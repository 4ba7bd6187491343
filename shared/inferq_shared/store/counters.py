"""Running totals for batches and for metrics. They move in the transaction that ends a job, so they always agree."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, bindparam, func, select, text, update

from inferq_shared.protocol.jobs import UNFINISHED, Json, Outcome, Status
from inferq_shared.protocol.kinds import KINDS
from inferq_shared.protocol.usage import Usage
from inferq_shared.store.schema import batches, counters, jobs, now

FIRST_TOKEN_BUCKETS_S = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, float("inf"))
TOTALS = ("succeeded", "failed", "cancelled", *Usage._fields)

_ADD_TO_BATCH = (
    update(batches)
    .where(batches.c.id == bindparam("batch_id"))
    .values({name: batches.c[name] + bindparam(f"more_{name}") for name in TOTALS})
)
# SQLite and PostgreSQL spell this alike, but SQLAlchemy has no one construct for it.
_ADD_TO_COUNTER = text(
    "INSERT INTO counters (model, name, total) VALUES (:model, :name, :more) "
    "ON CONFLICT (model, name) DO UPDATE SET total = counters.total + excluded.total"
)


class Increments:
    """What one transaction adds to the totals."""

    def __init__(self) -> None:
        self._by_batch: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._by_model: defaultdict[tuple[str, str], float] = defaultdict(float)

    def add_ending(self, model: str, batch_id: str | None, status: Status, error: Json | None) -> None:
        self._add(model, batch_id, {status: 1, f"error:{error['code']}": 1} if error else {status: 1})

    def add_outcome(self, outcome: Outcome) -> None:
        job, result = outcome.job, outcome.result
        self.add_ending(job.model, job.batch_id, "succeeded" if result else "failed", outcome.error)
        amounts: dict[str, Any] = {}
        if result:
            amounts |= {**KINDS[job.kind].usage(result)._asdict(), "reused": int(result.get("cached", False))}
        if outcome.tokens_per_second:
            amounts |= {"rate_sum": outcome.tokens_per_second, "rate_count": 1}
        if (seconds := outcome.first_token_s) is not None:
            amounts |= {
                f"first_token:{bisect.bisect_left(FIRST_TOKEN_BUCKETS_S, seconds)}": 1,
                "first_token_sum": seconds,
            }
        self._add(job.model, job.batch_id, amounts)

    def save(self, connection: Connection) -> None:
        """In sorted order, so that writes that go side by side cannot deadlock."""
        for batch_id, amounts in sorted(self._by_batch.items()):
            connection.execute(_ADD_TO_BATCH, {"batch_id": batch_id, **{f"more_{n}": amounts[n] for n in TOTALS}})
        if rows := [
            {"model": model, "name": name, "more": more}
            for (model, name), more in sorted(self._by_model.items())
            if more
        ]:
            connection.execute(_ADD_TO_COUNTER, rows)

    def _add(self, model: str, batch_id: str | None, amounts: dict[str, Any]) -> None:
        if batch_id:
            self._by_batch[batch_id].update(amounts)
        for name, amount in amounts.items():
            self._by_model[model, name] += amount


def totals(connection: Connection) -> Sequence[Row[*tuple[Any, ...]]]:
    return connection.execute(select(counters)).all()


def depths(connection: Connection, owner: str | None = None) -> Sequence[Row[*tuple[Any, ...]]]:
    """For each model and unfinished status: the number of jobs, and the age of the oldest."""
    summary = select(jobs.c.model, jobs.c.status, func.count(), now() - func.min(jobs.c.created_at))
    if owner is not None:
        # `owner || ''` keeps SQLite from walking the owner's ended jobs by the model index.
        summary = summary.where(jobs.c.owner + "" == owner)
    return connection.execute(summary.where(jobs.c.status.in_(UNFINISHED)).group_by(jobs.c.model, jobs.c.status)).all()
