"""Keeps this machine's workers in step with the settings, the orders and the queued work."""

import sys
import time
from contextlib import suppress

from sqlalchemy import Connection

from inferq.budget import plan
from inferq.hosted import Hosted
from inferq.sizes import budget_for, require_room, size_of
from inferq.supervisor import Supervisor
from inferq_shared.errors import InferqError
from inferq_shared.settings import Settings
from inferq_shared.store import residency, workers
from inferq_shared.store.database import Database
from inferq_shared.store.residency import Work
from inferq_shared.store.workers import Worker


class Fleet:
    def __init__(self, settings: Settings, database: Database, supervisor: Supervisor) -> None:
        require_room(settings)
        self._settings = settings
        self._database = database
        orders = database.read(residency.orders)
        self._models = {
            name: Hosted(name, model, supervisor, orders.get(name)) for name, model in settings.models.items()
        }
        for row in database.read(workers.known):
            if row.model in self._models:
                self._models[row.model].recall(row)
        self._announced: object = None
        self._renew_at = 0.0
        self._database_away = False

    def tend(self) -> None:
        for model in self._models.values():
            for replica in model.replicas:
                replica.poll()
        try:
            dead = self._observe()
            self._rearrange()
            self._announce(dead)
            self._database_away = False
        except InferqError as error:
            if not self._database_away:
                print(f"No model will load or unload for now. {error}", file=sys.stderr)
            self._database_away = True
        # Last, so that a failed worker ends only after this supervisor has announced its reason.
        for model in self._models.values():
            for replica in model.replicas:
                replica.tend()

    def rows(self) -> list[Worker]:
        return [model.row() for model in self._models.values()]

    def withdraw(self) -> None:
        with suppress(InferqError):
            self._database.write(residency.mark_stopped, [model.row_id for model in self._models.values()])

    def _observe(self) -> list[str]:
        """Returns the workers that have died without saying so."""
        models = self._models.values()
        rows = {row.id: row for row in self._database.read(workers.known)}
        orders = self._database.read(residency.orders)
        # A resident model's work decides nothing, unless this turn brings the order to unload it.
        watched = [m.name for m in models if not m.resident or (m.name in orders and not orders[m.name].load)]
        work = self._database.read(residency.work, watched)
        dead = [replica.worker_id for model in models for replica in model.replicas if replica.dead]
        for model in models:
            model.observe(rows, orders.get(model.name), work.get(model.name, Work()))
        return [worker_id for worker_id in dead if worker_id in rows and rows[worker_id].alive]

    def _rearrange(self) -> None:
        sizes = {name: size_of(self._settings, name, model.reported) for name, model in self._models.items()}
        claims = [claim for name, model in self._models.items() if (claim := model.claim(sizes[name]))]
        decided = plan(claims, budget_for(self._settings, list(sizes.values())))
        for name in decided.unload:
            print(f"Unloading {name} to make room.", file=sys.stderr)
            self._models[name].unload()
        for name in decided.load:
            self._models[name].load()

    def _announce(self, dead: list[str]) -> None:
        rows = self.rows()
        news = [(row.state, row.details["ordered_at"], row.details.get("kinds")) for row in rows]
        if dead or news != self._announced or time.monotonic() >= self._renew_at:
            self._database.write(_write_rows, rows, dead, self._settings.lease_s)
            self._announced, self._renew_at = news, time.monotonic() + self._settings.lease_s / 3


def _write_rows(connection: Connection, rows: list[Worker], dead: list[str], lease_s: float) -> None:
    for row in rows:
        workers.announce(connection, row, lease_s)
    if dead:
        residency.mark_stopped(connection, dead)
