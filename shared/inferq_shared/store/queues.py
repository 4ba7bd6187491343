"""Which worker each unfinished job is assigned to. One that has none is held back, in the database alone."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

from sqlalchemy import BindParameter, ColumnElement, Connection, bindparam, func, select, tuple_, update

from inferq_shared.protocol.fair_share import Flow
from inferq_shared.protocol.jobs import BATCH_PRIORITY, UNFINISHED, Job, Kind
from inferq_shared.store.schema import batches, jobs

_UNASSIGNED = (jobs.c.status == "queued") & jobs.c.worker_id.is_(None)
# A range, unlike IS NOT NULL, skips the held-back jobs in the index.
_ASSIGNED = jobs.c.status.in_(UNFINISHED) & (jobs.c.worker_id > "")
# PostgreSQL reads the index in order only if even its columns that are null are named.
_INDEX_ORDER = jobs.c["worker_id", "model", "priority", "owner", "batch_id", "rank", "id"]


class Candidate(NamedTuple):
    id: str
    width: int


class Holding(NamedTuple):
    """`number` of a worker's jobs, which are alike."""

    worker_id: str
    flow: Flow
    width: int
    number: int


def held_back(model: str | BindParameter[Any]) -> ColumnElement[bool]:
    return _UNASSIGNED & (jobs.c.model == model)


def _lines(owner: Any, batch_id: Any) -> ColumnElement[bool]:
    of_batch: ColumnElement[bool] = (
        (jobs.c.priority == BATCH_PRIORITY) & (jobs.c.owner == owner) & (jobs.c.batch_id == batch_id)
    )
    return held_back(bindparam("model")) & of_batch


_SINGLES = (
    select(jobs.c.priority, jobs.c.owner, jobs.c.id, jobs.c.width)
    .where(held_back(bindparam("model")), jobs.c.priority < BATCH_PRIORITY)
    .where(tuple_(jobs.c.priority, jobs.c.owner) >= tuple_(bindparam("priority"), bindparam("owner")))
    .order_by(*_INDEX_ORDER)
    .limit(bindparam("limit"))
)
_FIRST_LINE = select(jobs.c.id).where(_lines(batches.c.owner, batches.c.id)).order_by(*_INDEX_ORDER).limit(1)
_BATCHES = (
    select(batches.c.id, batches.c.owner)
    .where(batches.c.status == "in_progress", _FIRST_LINE.scalar_subquery().is_not(None))
    .order_by(batches.c.id)
)
_NEXT_LINES = (
    select(jobs.c.id, jobs.c.width)
    .where(_lines(bindparam("owner"), bindparam("batch_id")))
    .order_by(*_INDEX_ORDER)
    .limit(bindparam("limit"))
    .offset(bindparam("offset"))
)
_NEXT_MODEL = (
    select(jobs.c.model).where(_UNASSIGNED, jobs.c.model > bindparam("after")).order_by(*_INDEX_ORDER).limit(1)
)
_ALIKE = jobs.c["worker_id", "priority", "owner", "width"]
_HOLDINGS = select(*_ALIKE, func.count().label("number")).where(_ASSIGNED).group_by(*_ALIKE)
# Each `|| ''` keeps SQLite to the primary key.
_ASSIGN = (
    update(jobs)
    .where(jobs.c.id.in_(bindparam("job_ids")), jobs.c.status + "" == "queued", (jobs.c.worker_id + "").is_(None))
    .where(jobs.c.model + "" == bindparam("of_model"))
    .values(worker_id=bindparam("assignee"))
    .returning(jobs.c.id)
)


def waiting_singles(connection: Connection, model: str, limit: int) -> dict[Flow, list[Candidate]]:
    """Each flow's oldest held-back single jobs, up to `limit`. It skips from flow to flow, however long they are."""
    flows: dict[Flow, list[Candidate]] = {}
    start = Flow(0, "")
    while True:
        page: defaultdict[Flow, list[Candidate]] = defaultdict(list)
        rows = connection.execute(_SINGLES, {"model": model, "limit": limit, **start._asdict()}).all()
        for priority, owner, job_id, width in rows:
            page[Flow(priority, owner)].append(Candidate(job_id, width))
        flows |= page
        if len(rows) < limit:
            return flows
        # The last flow was cut short, unless it had the page to itself.
        last = list(page)[-1]
        start = last if len(page) > 1 else last._replace(owner=f"{last.owner}\x01")


def waiting_batches(connection: Connection, model: str) -> dict[str, str]:
    """The owner of each batch in progress that has lines held back for the model."""
    return {row.id: row.owner for row in connection.execute(_BATCHES, {"model": model})}


def next_lines(
    connection: Connection, model: str, owner: str, batch_id: str, offset: int, limit: int
) -> list[Candidate]:
    """A batch's held-back lines, in prompt order."""
    values = {"model": model, "owner": owner, "batch_id": batch_id, "offset": offset, "limit": limit}
    return [Candidate(*row) for row in connection.execute(_NEXT_LINES, values)]


def waiting_models(connection: Connection) -> list[str]:
    """The models that have jobs held back."""
    models = [""]
    while model := connection.scalar(_NEXT_MODEL, {"after": models[-1]}):
        models.append(model)
    return models[1:]


def assigned_models(connection: Connection) -> set[str]:
    return set(connection.scalars(select(jobs.c.model).where(_ASSIGNED).distinct()))


def holdings(connection: Connection) -> list[Holding]:
    """What each worker has been assigned and has not finished."""
    rows = connection.execute(_HOLDINGS)
    return [Holding(row.worker_id, Flow(row.priority, row.owner), row.width, row.number) for row in rows]


def position(connection: Connection, job: Job) -> int | None:
    """A queued job's place by priority and age, from 1. Batch lines take turns, and have none."""
    if job.status != "queued" or job.batch_id:
        return None
    ahead = (jobs.c.priority <= job.priority) & ((jobs.c.priority < job.priority) | (jobs.c.id < job.id))
    return connection.execute(select(func.count()).where(held_back(job.model), ahead)).scalar_one() + 1


def assign(connection: Connection, model: str, job_ids: dict[str, list[str]]) -> set[str]:
    """Takes each worker's new jobs. Returns those that were still held back: another gateway may have been first."""
    return {
        job_id
        for worker_id, ids in job_ids.items()
        for job_id in connection.scalars(_ASSIGN, {"job_ids": ids, "of_model": model, "assignee": worker_id})
    }


def unclaimed(connection: Connection) -> dict[str, set[str]]:
    """For each worker, the jobs that should be in its Redis queue."""
    found: defaultdict[str, set[str]] = defaultdict(set)
    query = select(jobs.c.worker_id, jobs.c.id).where(jobs.c.status == "queued", jobs.c.worker_id > "")
    for worker_id, job_id in connection.execute(query):
        found[worker_id].add(job_id)
    return found


def hold_back(connection: Connection, worker_id: str, job_ids: Collection[str] | None = None) -> None:
    """Undo `assign` for jobs that never reached their worker: these, or all."""
    unsent = update(jobs).where(jobs.c.status == "queued", jobs.c.worker_id == worker_id).values(worker_id=None)
    connection.execute(unsent if job_ids is None else unsent.where(jobs.c.id.in_(job_ids)))


def held_back_ids(
    connection: Connection, model: str, owner: str | None, kinds: Collection[Kind], limit: int
) -> list[str]:
    """An owner of None is everybody."""
    query = select(jobs.c.id).where(held_back(model), (jobs.c.kind + "").in_(kinds))
    if owner is not None:
        query = query.where(jobs.c.priority.in_(range(BATCH_PRIORITY + 1)), jobs.c.owner == owner)
    return list(connection.scalars(query.order_by(*_INDEX_ORDER).limit(limit)))


def move(connection: Connection, job_ids: Collection[str], model: str) -> int:
    return connection.execute(update(jobs).where(jobs.c.id.in_(job_ids)).values(model=model)).rowcount
