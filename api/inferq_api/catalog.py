"""Which models take jobs, and how each is doing."""

import shlex
import socket
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from inferq_shared.errors import InferqError, wrong_kind
from inferq_shared.protocol.jobs import Json, Kind
from inferq_shared.protocol.kinds import KINDS
from inferq_shared.protocol.text.requests import THINKING_SUFFIX
from inferq_shared.settings import ModelSettings
from inferq_shared.store import supervisors, workers
from inferq_shared.store.batches import Offers
from inferq_shared.store.database import Database
from inferq_shared.store.supervisors import SupervisorRecord
from inferq_shared.store.workers import Worker

# A model is in the first of these that a worker or a supervisor reports. So it has failed only if nobody can load it.
_STATES = ("unloading", "ready", "loading", "unloaded", "failed")
_HOST = socket.gethostname()


class Catalog:
    """The fleet as it was at one moment."""

    def __init__(
        self,
        configured: Mapping[str, ModelSettings],
        workers: Sequence[Worker],
        supervisors: Sequence[SupervisorRecord] = (),
    ) -> None:
        self._configured = configured
        self._supervisors = [record for record in supervisors if record.alive]
        self.workers = [worker for worker in workers if worker.alive]
        self._last_kinds = {w.model: kinds for w in workers if (kinds := w.details.get("kinds"))}
        self._present = [*configured, *(r.model for r in self._supervisors), *(w.model for w in self.workers)]
        # A model whose workers are away keeps taking jobs, unless it was this machine's and is no longer configured.
        away = [w.model for w in workers if w.details.get("host", _HOST) != _HOST]
        if not configured:
            away = [*(r.model for r in supervisors), *(w.model for w in workers)]
        self.names = list(dict.fromkeys([*self._present, *away]))
        # A dead supervisor's word counts only for a model that is away.
        reported = [r for r in supervisors if r.alive or (r.model in away and r.model not in self._present)]
        described: list[tuple[str, ModelSettings | SupervisorRecord]] = [*configured.items()]
        described += [(record.model, record) for record in reported]
        # The first claim to a name stands: models' own names, then aliases, then hub ids.
        self._named = {name: name for name in self.names}
        for name, model in described:
            for alias in model.aliases:
                self._named.setdefault(alias, name)
        for name, model in described:
            self._named.setdefault(model.hub_id or name, name)

    @property
    def ready(self) -> bool:
        """Whether every resident model that is configured here or has a living worker can serve."""
        return bool(self._present) and all(self.state(name) == "ready" for name in self._present if self.resident(name))

    def choose(self, kind: Kind, wanted: str | None, earlier: Offers | None = None) -> str:
        """The model for a job: the one it asks for, or else the first configured model that takes its kind.

        A model in `earlier` that has gone since still takes the job, which then waits.
        """
        try:
            return self._choose(kind, wanted)
        except InferqError:
            for name, kinds in (earlier or {}).items():
                if name not in self.names and kind in kinds and wanted in (None, name, name + THINKING_SUFFIX):
                    return name
            raise

    def offers(self) -> Offers:
        return {name: list(self.kinds(name) or self._possible_kinds(name)) for name in self.names}

    def _choose(self, kind: Kind, wanted: str | None) -> str:
        if wanted is not None:
            candidates = [self.resolve(wanted)]
        else:
            candidates = sorted(self.names, key=lambda name: self._doubt(name, kind))
        for name in candidates:
            if kind in (self.kinds(name) or self._possible_kinds(name)):
                return name
        if wanted is not None:
            raise wrong_kind(wanted, kind)
        raise self._not_found(f"No model takes {kind} jobs.")

    def _doubt(self, name: str, kind: Kind) -> int:
        """A checkpoint's kinds show only when it loads. Until then, those that it had last time are the best guess."""
        if known := self.kinds(name) or self._last_kinds.get(name):
            return 0 if kind in known else 2
        return int(KINDS[kind].depends_on_weights and set(self._possible_kinds(name)) != {kind})

    def resolve(self, name: str) -> str:
        """The model that a name, an alias or a hub id stands for."""
        for candidate in (name, name.removesuffix(THINKING_SUFFIX)):
            if candidate in self._named:
                return self._named[candidate]
        hint = " To serve one under another name, add that to its `aliases`." if self.names else ""
        raise self._not_found(f"There is no model {name!r}.", hint)

    def aliases(self, name: str) -> list[str]:
        return [alias for alias, model in self._named.items() if model == name and alias != name]

    def kinds(self, name: str) -> list[Kind]:
        """Empty until a worker has loaded the model."""
        reported = [*(r.kinds for r in self.supervisors(name)), *(w.details.get("kinds") for w in self._workers(name))]
        return next(filter(None, reported), [])

    def path(self, name: str) -> str | None:
        """How a loaded model's jobs run."""
        return next(filter(None, (worker.details.get("path") for worker in self._workers(name))), None)

    def _possible_kinds(self, name: str) -> Collection[Kind]:
        if model := self._configured.get(name):
            return model.possible_kinds
        return {kind for record in self.supervisors(name) for kind in record.possible_kinds} or KINDS

    def _not_found(self, message: str, hint: str = "") -> InferqError:
        known = f"The models are: {', '.join(self.names)}." if self.names else "No worker has announced a model."
        return InferqError(f"{message} {known}{hint}", "model_not_found", "model")

    def supervisors(self, name: str) -> list[SupervisorRecord]:
        return [record for record in self._supervisors if record.model == name]

    def _workers(self, name: str) -> list[Worker]:
        return [worker for worker in self.workers if worker.model == name]

    def resident(self, name: str) -> bool:
        if records := self.supervisors(name):
            return any(record.resident for record in records)
        return name not in self._configured or self._configured[name].idle_unload_s is None

    def state(self, name: str) -> str:
        states: set[str] = {*(r.state for r in self.supervisors(name)), *(w.state for w in self._workers(name))}
        if "loaded" in states:
            # One machine's unloading says nothing of the model while another keeps it.
            states.discard("unloading")
        return next((state for state in _STATES if state in states), "away")

    def load_error(self, name: str) -> InferqError | None:
        """Why the model could not be loaded, while it has failed or is being tried again."""
        reasons = [*(r.error for r in self.supervisors(name)), *(w.details.get("error") for w in self._workers(name))]
        if self.state(name) not in ("failed", "loading") or not (reason := next(filter(None, reasons), None)):
            return None
        return InferqError(f"The model {name} could not be loaded: {reason}", "model_load_failed")

    def why_waiting(self, name: str) -> Json | None:
        """Why the model's queued jobs cannot run. None if they only wait their turn."""
        quoted = shlex.quote(name)
        ways_out = f"move its jobs with `inferq jobs move {quoted} MODEL`, or `inferq jobs cancel --model {quoted}`."
        if any(worker.state == "ready" for worker in self._workers(name)):
            return None
        if name not in self.names:
            reason, message = "no_model", f"There is no model {name} any more. Serve it again, {ways_out}"
        elif error := self.load_error(name):
            reason, message = "load_failed", f"{error} It is tried again at intervals, and at `inferq load {quoted}`."
        elif self.supervisors(name) or self._workers(name):
            reason, message = "loading", f"The model {name} is loading."
        else:
            reason, message = "no_worker", f"No worker is running {name}. Start one, {ways_out}"
        return {"reason": reason, "model": name, "message": message}


class Catalogs:
    """Reads the catalog, and keeps the latest."""

    def __init__(self, database: Database, configured: Mapping[str, ModelSettings]) -> None:
        self._database = database
        self._configured = configured
        self._latest: Catalog | None = None

    def read(self) -> Catalog:
        self._latest = self._database.read(lambda c: Catalog(self._configured, workers.known(c), supervisors.known(c)))
        return self._latest

    def recent(self) -> Catalog:
        """The dispatcher reads it every second."""
        return self._latest or self.read()

    def choose_model(self, kind: Kind, wanted: str | None) -> str:
        """A recent catalog is fresh enough to accept a job by, not to refuse one."""
        if wanted:
            with suppress(InferqError):
                return self.recent().choose(kind, wanted)
        return self.read().choose(kind, wanted)
