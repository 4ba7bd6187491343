"""Keeps this machine's workers in step with the settings, the commands and the queued work."""

import math
import sys
import time
from contextlib import suppress

from sqlalchemy import Connection

from inferq_shared.errors import InferqError
from inferq_shared.settings import Settings
from inferq_shared.store import activity, queues, supervisors, transitions, workers
from inferq_shared.store.activity import ModelActivity
from inferq_shared.store.database import Database
from inferq_shared.store.supervisors import SupervisorRecord
from inferq_supervisor.budget import plan
from inferq_supervisor.hosted_model import HostedModel
from inferq_supervisor.processes import ProcessGroup
from inferq_supervisor.sizes import MemoryUse, budget_for, require_room, size_of

_SUSPENSION_S = 2


class Fleet:
    def __init__(self, settings: Settings, database: Database, processes: ProcessGroup) -> None:
        require_room(settings)
        self._settings = settings
        self._database = database
        commands = database.read(supervisors.commands)
        self._models = {
            name: HostedModel(name, model, processes, commands.get(name)) for name, model in settings.models.items()
        }
        for name, memory_use in database.read(_earlier_memory_use).items():
            if name in self._models:
                self._models[name].memory_use = memory_use
        self._announced: object = None
        self._renew_at = 0.0
        self._database_away = False
        # Workers that have ended and are yet to be reported, and whether each crashed.
        self._exits: dict[str, bool] = {}
        self._polled_at = time.monotonic()
        self._resumed_at = -math.inf

    def reconcile(self) -> None:
        self._note_exits()
        try:
            self._observe()
            self._rearrange()
            self._announce()
            self._database_away = False
        except InferqError as error:
            if not self._database_away:
                print(f"No model will load or unload for now. {error}", file=sys.stderr)
            self._database_away = True
        # Last, so that a failed worker ends only after this supervisor has announced its reason.
        for model in self._models.values():
            for replica in model.replicas:
                replica.reconcile()

    def records(self) -> list[SupervisorRecord]:
        return [model.record() for model in self._models.values()]

    def withdraw(self) -> None:
        with suppress(InferqError):
            self._database.write(supervisors.mark_stopped, [model.record_id for model in self._models.values()])

    def _note_exits(self) -> None:
        now = time.monotonic()
        if now - self._polled_at > self._settings.hang_timeout_s + _SUSPENSION_S:
            self._resumed_at = now
        self._polled_at = now
        for model in self._models.values():
            for replica in model.replicas:
                if replica.poll():
                    # After a long suspension, a worker's watchdog takes the gap for a hang.
                    self._exits[replica.worker_id] = replica.crashed and now - self._resumed_at > _SUSPENSION_S

    def _observe(self) -> None:
        models = self._models.values()
        rows = {row.id: row for row in self._database.read(workers.known)}
        commands = self._database.read(supervisors.commands)
        # A resident model's work decides nothing, unless this turn brings the command to unload it.
        watched = [m.name for m in models if not m.resident or (m.name in commands and not commands[m.name].load)]
        activities = self._database.read(activity.of_models, watched)
        for model in models:
            model.observe(rows, commands.get(model.name), activities.get(model.name, ModelActivity()))

    def _rearrange(self) -> None:
        sizes = {name: size_of(self._settings, name, model.memory_use) for name, model in self._models.items()}
        demands = [demand for name, model in self._models.items() if (demand := model.demand(sizes[name]))]
        decided = plan(demands, budget_for(self._settings, list(sizes.values())))
        for name in decided.unload:
            print(f"Unloading {name} to make room.", file=sys.stderr)
            self._models[name].unload()
        for name in decided.load:
            self._models[name].load()

    def _announce(self) -> None:
        records = self.records()
        states = [(record.state, record.applied_command_at, record.kinds) for record in records]
        if self._exits or states != self._announced or time.monotonic() >= self._renew_at:
            self._database.write(_write_records, records, self._exits, self._settings.lease_s)
            self._exits = {}
            self._announced, self._renew_at = states, time.monotonic() + self._settings.lease_s / 3


def _earlier_memory_use(connection: Connection) -> dict[str, MemoryUse]:
    found = {r.model: MemoryUse(r.device, r.memory_bytes, r.vram_bytes) for r in supervisors.known(connection)}
    # A worker that reports kinds had loaded its model.
    return found | {w.model: MemoryUse.of(w.details) for w in workers.known(connection) if "kinds" in w.details}


def _write_records(
    connection: Connection, records: list[SupervisorRecord], exits: dict[str, bool], lease_s: float
) -> None:
    for record in records:
        supervisors.announce(connection, record, lease_s)
    for worker_id, crashed in exits.items():
        workers.mark_stopped(connection, [worker_id])
        # Its jobs need not wait for their leases to end.
        transitions.requeue_from(connection, worker_id, crashed)
        queues.hold_back(connection, worker_id)
