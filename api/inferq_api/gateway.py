"""The gateway's parts, wired together, and the lifetime of those that run in the background."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from inferq_api.cancellation import Canceller
from inferq_api.catalog import Catalogs
from inferq_api.quota import Quota
from inferq_api.services.bulk_work import BulkWork
from inferq_api.services.compaction import Compaction
from inferq_api.services.dispatcher import Dispatcher
from inferq_api.services.pruning import start_pruning
from inferq_api.services.rescue import Rescue
from inferq_api.services.webhooks import Webhooks
from inferq_api.streams.hub import Hub
from inferq_api.submission import Submitter
from inferq_api.views.depths import Depths
from inferq_api.views.previews import Previews
from inferq_shared.redis.broker import Broker
from inferq_shared.redis.connection import connect_redis, require_usable
from inferq_shared.settings import Settings
from inferq_shared.store.database import open_database


class Gateway:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.database = database = open_database(settings)
        require_usable(settings.broker_url)
        self.redis = connect_redis(settings.broker_url)
        self.catalogs = Catalogs(database, settings.models)
        self.catalogs.read()
        self.quota = Quota(database, settings.max_unfinished_jobs)
        self.depths = Depths(database)
        self.previews = Previews(database)
        self.webhooks = Webhooks(database, settings)
        self.canceller = Canceller(database, self.redis)
        self._compaction = Compaction(database)
        self.bulk_work = BulkWork(
            database, self.catalogs.read, self.quota, lambda: self.dispatcher.wake(), self._compaction.wake
        )
        broker = Broker(settings.broker_url)
        rescue = Rescue(database, broker, settings.lease_s, self.canceller.announce)
        self.dispatcher: Dispatcher = Dispatcher(
            database, broker, lambda: rescue.run(self.catalogs.read()), self.bulk_work.wake
        )
        self.submitter = Submitter(database, self.catalogs, self.quota, self.webhooks, self.dispatcher)
        self.hub = Hub(database, self.redis, settings, wake_dispatch=self.dispatcher.wake)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self.dispatcher.start()
        self.bulk_work.start()
        self._compaction.start()
        start_pruning(self.database, self.settings.keep_results_s, on_pruned=self.bulk_work.wake)
        background = [asyncio.create_task(self.hub.run()), asyncio.create_task(self.webhooks.run())]
        yield
        for task in background:
            task.cancel()
        self.dispatcher.stop()
        self.bulk_work.stop()
