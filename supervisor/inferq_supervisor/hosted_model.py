"""A model under this supervisor: its replicas, its commands, and how long it has been idle or waiting."""

import time
from collections.abc import Mapping

from inferq_shared.ids import new_id
from inferq_shared.protocol.jobs import Kind
from inferq_shared.settings import ModelSettings
from inferq_shared.store.activity import ModelActivity
from inferq_shared.store.supervisors import LoadCommand, SupervisorRecord, SupervisorState
from inferq_shared.store.workers import Worker
from inferq_supervisor.budget import Demand, Memory, Phase
from inferq_supervisor.processes import ProcessGroup
from inferq_supervisor.replica import Replica
from inferq_supervisor.sizes import MemoryUse

_FIRST_RETRY_S, _LONGEST_RETRY_S = 2, 120


class HostedModel:
    def __init__(
        self, name: str, settings: ModelSettings, processes: ProcessGroup, command: LoadCommand | None
    ) -> None:
        """`command` is the one from before this supervisor started, which it ignores."""
        self.name = name
        self.record_id = new_id("supervisor_")
        self.resident = settings.idle_unload_s is None
        self.replicas: list[Replica] = []
        self.memory_use = MemoryUse()
        # Unlike the memory use, never taken from an earlier run: with wrong kinds, jobs would be refused.
        self._kinds: list[Kind] = []
        self._settings = settings
        self._processes = processes
        self._command = command
        self._load_wanted = self._unload_wanted = False
        self._activity = ModelActivity()
        self._active_at = time.monotonic()
        self._wanted_at: float | None = None
        self._loaded_at: float | None = None
        self._last_error: str | None = None
        self._retry_delay_s = _FIRST_RETRY_S
        self._retry_at: float | None = None

    def observe(self, rows: Mapping[str, Worker], command: LoadCommand | None, activity: ModelActivity) -> None:
        now = time.monotonic()
        for replica in self.replicas:
            replica.observe(rows)
        self.replicas = [r for r in self.replicas if r.error or not (r.stopping and r.dead)]
        serving = [rows[r.worker_id] for r in self._live if r.loaded and r.worker_id in rows]
        if serving:
            largest = max((row.details for row in serving), key=lambda details: details["memory_bytes"])
            self.memory_use, self._kinds = MemoryUse.of(largest), largest["kinds"]
            self._loaded_at = self._loaded_at or now
        if activity.unfinished or activity.ended != self._activity.ended or not self._loaded_at:
            self._active_at = now
        self._activity = activity
        if command and command != self._command:
            self._apply(command)
        self._retry_if_due(now)
        if self._live and not activity.unfinished and (self._unload_wanted or self._expired):
            self.unload()
        if not self._live:
            self._unload_wanted, self._loaded_at = False, None
        wanted = self._phase == "unloaded" and (activity.unfinished or self._load_wanted)
        self._wanted_at = (self._wanted_at or now) if wanted else None

    def demand(self, size: Memory) -> Demand | None:
        """None for a model that has failed, and so neither holds memory nor wants any."""
        if self._phase == "unloaded" and self._error:
            return None
        now = time.monotonic()
        return Demand(
            self.name,
            size,
            self._phase,
            self.resident,
            waiting_s=self._wanted_at and now - self._wanted_at,
            idle_s=None if self._activity.unfinished else now - self._active_at,
            overtime_s=now - (self._loaded_at or now) - self._settings.turn_s,
            running_s=self._activity.running_s,
        )

    def load(self) -> None:
        missing = set(range(self._settings.replicas)) - {replica.index for replica in self._live}
        self.replicas += [Replica(self._processes, self.name, index) for index in sorted(missing)]
        self._load_wanted, self._wanted_at = False, None

    def unload(self) -> None:
        for replica in self.replicas:
            replica.stop()
        self._forget_errors()
        self._loaded_at = None

    def record(self) -> SupervisorRecord:
        return SupervisorRecord(
            self.record_id,
            self.name,
            self._state,
            self.resident,
            applied_command_at=self._command.issued_at if self._command else 0,
            error=self._error or self._last_error,
            possible_kinds=list(self._settings.possible_kinds),
            aliases=self._settings.aliases,
            hub_id=self._settings.hub_id,
            kinds=self._kinds,
            **self.memory_use._asdict(),
        )

    def _apply(self, command: LoadCommand) -> None:
        self._command = command
        self.resident = command.load and self._settings.idle_unload_s is None
        self._load_wanted, self._unload_wanted = command.load, not command.load
        self._active_at = time.monotonic()
        self._retry_delay_s = _FIRST_RETRY_S
        self._last_error = self._last_error if command.load else None
        self._forget_errors()
        # With some replicas running, the model has its memory already.
        if command.load and self._live:
            self.load()

    def _retry_if_due(self, now: float) -> None:
        if not self._error:
            if self._live and all(replica.loaded for replica in self._live):
                self._last_error, self._retry_delay_s = None, _FIRST_RETRY_S
        elif self._retry_at is None:
            self._last_error, self._retry_at = self._error, now + self._retry_delay_s
            self._retry_delay_s = min(2 * self._retry_delay_s, _LONGEST_RETRY_S)
        elif now >= self._retry_at and (self.resident or self._activity.unfinished):
            self._forget_errors()
            if self._live:
                self.load()

    def _forget_errors(self) -> None:
        self._retry_at = None
        for replica in self.replicas:
            if replica.error:
                replica.stop()
                replica.error = None

    @property
    def _live(self) -> list[Replica]:
        return [replica for replica in self.replicas if not replica.stopping and not replica.error]

    @property
    def _error(self) -> str | None:
        return next((replica.error for replica in self.replicas if replica.error), None)

    @property
    def _expired(self) -> bool:
        limit_s = self._settings.idle_unload_s
        return bool(self._loaded_at) and limit_s is not None and time.monotonic() - self._active_at > limit_s

    @property
    def _phase(self) -> Phase:
        if self._live:
            return "loaded" if self._loaded_at else "loading"
        return "unloaded" if all(replica.dead for replica in self.replicas) else "stopping"

    @property
    def _state(self) -> SupervisorState:
        if self._live:
            serving = any(replica.loaded for replica in self._live)
            return "unloading" if self._unload_wanted else "loaded" if serving else "loading"
        if self._error:
            return "failed"
        if self.resident or self._load_wanted or self._activity.unfinished:
            return "loading"
        return "unloading" if self._phase == "stopping" else "unloaded"
