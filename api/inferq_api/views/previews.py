"""Jobs in brief, for lists that are polled: the start of the prompt, and no result."""

from functools import lru_cache

from inferq_shared.protocol.jobs import Job, Json, Kind
from inferq_shared.protocol.kinds import KINDS
from inferq_shared.store import jobs
from inferq_shared.store.database import Database

_PREVIEW_CHARS = 200


class Previews:
    """A request never changes and can hold megabytes of pictures, so each is read once."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._preview = lru_cache(4096)(self._read)

    def brief(self, job: Job, whole: Json) -> Json:
        shown = {name: value for name, value in whole.items() if name not in ("result", "cached")}
        return {**shown, "preview": self._preview(job.id, job.kind)}

    def _read(self, job_id: str, kind: Kind) -> str:
        request = self._database.read(jobs.request, job_id)
        return KINDS[kind].preview(request)[:_PREVIEW_CHARS] if request else ""
