"""One Redis subscription for the whole gateway, shared out to the requests that watch a job."""

import asyncio
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from redis import Redis, RedisError
from starlette.concurrency import run_in_threadpool

from inferq_shared.errors import InferqError
from inferq_shared.process import Loop
from inferq_shared.protocol.jobs import Job
from inferq_shared.redis import events
from inferq_shared.redis.connection import messages
from inferq_shared.redis.events import EventBatch, Fragment
from inferq_shared.settings import Settings
from inferq_shared.store import jobs, outputs
from inferq_shared.store.database import Database

_CHECK_INTERVAL_S = 1
_IDS_A_QUERY = 5000


class Watch:
    def __init__(self) -> None:
        # A slow reader loses the oldest fragments here, and reads them from the replay log.
        self.fragments: deque[Fragment] = deque(maxlen=64)
        self.ended = asyncio.Event()
        self.changed = asyncio.Event()


class Hub:
    def __init__(
        self, database: Database, client: Redis, settings: Settings, wake_dispatch: Callable[[], None]
    ) -> None:
        self._database = database
        self._redis = client
        self._max_watches = settings.max_subscribers
        self._watch_count = 0
        self._wake_dispatch = wake_dispatch
        self._watches: defaultdict[str, set[Watch]] = defaultdict(set)

    async def run(self) -> None:
        Loop("listening", partial(self._listen, asyncio.get_running_loop()), interval_s=0.2).start()
        await self._check_database()

    def require_room(self) -> None:
        """Call before taking on a request that will wait for a job."""
        if self._watch_count >= self._max_watches:
            message = f"This gateway serves at most {self._max_watches:,} waiting callers. Submit a job and poll it."
            raise InferqError(message, "rate_limit_exceeded")

    @contextmanager
    def watch(self, job_id: str) -> Iterator[Watch]:
        """Open this before reading the job, so that nothing falls between the two."""
        watch = Watch()
        self._watches[job_id].add(watch)
        self._watch_count += 1
        try:
            yield watch
        finally:
            self._watch_count -= 1
            self._watches[job_id].remove(watch)
            if not self._watches[job_id]:
                del self._watches[job_id]

    async def read_job(self, job_id: str, owner: str | None = None) -> Job:
        return await run_in_threadpool(self._database.read, jobs.get, job_id, owner)

    async def read_log(self, job_id: str, attempt: int, number: int) -> list[Fragment]:
        try:
            return await asyncio.to_thread(events.read_log, self._redis, job_id, attempt, number)
        except RedisError:
            return []

    async def read_stored_events(self, job: Job) -> Iterator[Fragment]:
        """The fragments of an ended job's last attempt."""
        stored = await run_in_threadpool(self._database.read, outputs.events, job)
        return (Fragment(job.id, job.attempts, number, data) for number, data in enumerate(stored))

    async def wait_for_end(self, job_id: str, owner: str, timeout_s: float | None = None) -> Job:
        with self.watch(job_id) as watch:
            job = await self.read_job(job_id, owner)
            if job.ended or timeout_s == 0:
                return job
            with suppress(TimeoutError):
                await asyncio.wait_for(watch.ended.wait(), timeout_s)
            return await self.read_job(job_id)

    def _deliver(self, batch: EventBatch) -> None:
        for fragment in batch.fragments:
            for watch in self._watches.get(fragment.job_id, ()):
                watch.fragments.append(fragment)
                watch.changed.set()
        for job_id in batch.ended_job_ids:
            for watch in self._watches.get(job_id, ()):
                watch.ended.set()
                watch.changed.set()

    def _listen(self, loop: asyncio.AbstractEventLoop) -> None:
        with suppress(RedisError):
            for message in messages(self._redis, events.EVENTS_CHANNEL):
                batch = EventBatch.decode(message)
                if batch.wake_dispatch:
                    self._wake_dispatch()
                if self._watches:
                    loop.call_soon_threadsafe(self._deliver, batch)

    async def _check_database(self) -> None:
        """Notice endings that Redis did not report."""
        while True:
            await asyncio.sleep(_CHECK_INTERVAL_S)
            watched = iter(list(self._watches))
            with suppress(InferqError):
                while job_ids := set(itertools.islice(watched, _IDS_A_QUERY)):
                    unfinished = await run_in_threadpool(self._database.read, jobs.unfinished_among, job_ids)
                    self._deliver(EventBatch(ended_job_ids=list(job_ids - unfinished)))
