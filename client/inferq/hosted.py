"""A model under this supervisor: its replicas, its orders, and how long it has been idle or waiting."""

import time
from collections.abc import Mapping

from inferq.budget import Claim, Memory, Phase
from inferq.replica import Replica
from inferq.supervisor import Supervisor
from inferq_shared.ids import new_id
from inferq_shared.jobs import Json
from inferq_shared.settings import ModelSettings
from inferq_shared.store.residency import SUPERVISOR_PREFIX, Order, Work, is_supervisor
from inferq_shared.store.workers import Worker

_SIZE_KEYS = ("device", "memory_bytes", "vram_bytes")


class Hosted:
    def __init__(self, name: str, settings: ModelSettings, supervisor: Supervisor, order: Order | None) -> None:
        """`order` is the one from before this supervisor started, which it does not obey."""
        self.name = name
        self.row_id = new_id(SUPERVISOR_PREFIX)
        self.resident = settings.idle_unload_s is None
        self.replicas: list[Replica] = []
        # What the workers last said of the model: kinds, device and memory.
        self.reported: Json = {}
        self._settings = settings
        self._supervisor = supervisor
        self._order = order
        self._load_ordered = self._unload_ordered = False
        self._work = Work()
        self._active_at = time.monotonic()
        self._wanted_at: float | None = None
        self._loaded_at: float | None = None

    def recall(self, row: Worker) -> None:
        """Take the size from a row of an earlier run. Not the kinds: with wrong ones, jobs would be refused."""
        if "kinds" in row.details or is_supervisor(row):
            self.reported |= {key: row.details[key] for key in _SIZE_KEYS if key in row.details}

    def observe(self, rows: Mapping[str, Worker], order: Order | None, work: Work) -> None:
        now = time.monotonic()
        for replica in self.replicas:
            replica.observe(rows)
        self.replicas = [r for r in self.replicas if r.error or not (r.stopping and r.dead)]
        serving = [rows[r.worker_id] for r in self._live if r.loaded and r.worker_id in rows]
        if serving:
            largest = max((row.details for row in serving), key=lambda details: details["memory_bytes"])
            self.reported = {key: largest[key] for key in ("kinds", *_SIZE_KEYS) if key in largest}
            self._loaded_at = self._loaded_at or now
        if work.unfinished or work.tally != self._work.tally or not self._loaded_at:
            self._active_at = now
        self._work = work
        if order and order != self._order:
            self._obey(order)
        if self._live and not work.unfinished and (self._unload_ordered or self._expired):
            self.unload()
        if not self._live:
            self._unload_ordered, self._loaded_at = False, None
        wanted = self._phase == "unloaded" and (work.unfinished or self._load_ordered)
        self._wanted_at = (self._wanted_at or now) if wanted else None

    def claim(self, size: Memory) -> Claim | None:
        """None for a model that has failed, and so neither holds memory nor wants any."""
        if self._phase == "unloaded" and self._error:
            return None
        now = time.monotonic()
        return Claim(
            self.name,
            size,
            self._phase,
            self.resident,
            waiting_s=self._wanted_at and now - self._wanted_at,
            idle_s=None if self._work.unfinished else now - self._active_at,
            overtime_s=now - (self._loaded_at or now) - self._settings.turn_s,
            running_s=self._work.running_s,
        )

    def load(self) -> None:
        missing = set(range(self._settings.replicas)) - {replica.index for replica in self._live}
        self.replicas += [Replica(self._supervisor, self.name, index) for index in sorted(missing)]
        self._load_ordered, self._wanted_at = False, None

    def unload(self) -> None:
        for replica in self.replicas:
            replica.stop()
        self._forget_errors()
        self._loaded_at = None

    def row(self) -> Worker:
        ordered_at = self._order.ordered_at if self._order else 0
        details = {**self.reported, "resident": self.resident, "ordered_at": ordered_at, "error": self._error}
        return Worker(self.row_id, self.name, self._state, 0, details)

    def _obey(self, order: Order) -> None:
        self._order = order
        self.resident = order.load and self._settings.idle_unload_s is None
        self._load_ordered, self._unload_ordered = order.load, not order.load
        self._active_at = time.monotonic()
        self._forget_errors()
        # With some replicas running, the model has its memory already.
        if order.load and self._live:
            self.load()

    def _forget_errors(self) -> None:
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
    def _state(self) -> str:
        if self._live:
            serving = any(replica.loaded for replica in self._live)
            return "unloading" if self._unload_ordered else "loaded" if serving else "loading"
        if self._error:
            return "failed"
        if self.resident or self._load_ordered or self._work.unfinished:
            return "loading"
        return "unloading" if self._phase == "stopping" else "unloaded"
