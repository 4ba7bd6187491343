"""Which models take jobs, and how each is doing."""

import socket
from collections.abc import Mapping, Sequence
from typing import Any, get_args

from inferq_shared.constraints import require_compilable
from inferq_shared.errors import InferqError, wrong_kind
from inferq_shared.requests import THINKING_SUFFIX, ChatRequest, Kind, Request, TextRequest, parse_request
from inferq_shared.settings import ModelSettings
from inferq_shared.store.residency import is_supervisor
from inferq_shared.store.workers import Worker

# A model is in the first of these that a worker or a supervisor reports. So it has failed only if nobody can load it.
_STATES = ("unloading", "ready", "loading", "unloaded", "failed")
# A machine that could serve a model is waited for this long, before another's failure to load it ends its jobs.
_AWAY_PATIENCE_S = 300
_HOST = socket.gethostname()


def examine(kind: Kind, request: Request) -> Kind:
    """The checks of a parsed request that need no catalog. Returns its true kind."""
    if isinstance(request, TextRequest):
        require_compilable(request)
    return "vision" if isinstance(request, ChatRequest) and request.images else kind


class Catalog:
    def __init__(self, configured: Mapping[str, ModelSettings], workers: Sequence[Worker]) -> None:
        self._configured = configured
        self._alive = [worker for worker in workers if worker.alive]
        self.workers = [worker for worker in self._alive if not is_supervisor(worker)]
        self._rows = workers
        # A model whose workers are away keeps taking jobs, unless it was this machine's and is no longer configured.
        away = [row.model for row in workers if not configured or row.details.get("host", _HOST) != _HOST]
        self.names = list(dict.fromkeys([*configured, *(row.model for row in self._alive), *away]))

    @property
    def ready(self) -> bool:
        """Whether every resident model that is configured here or has a living worker can serve."""
        expected = {*self._configured, *(row.model for row in self._alive)}
        return bool(expected) and all(self.state(name) == "ready" for name in expected if self.resident(name))

    def admit(self, kind: Kind, body: Any) -> tuple[Kind, str]:
        """Check a request as far as can be done without its model. Returns its true kind, and the model."""
        request = parse_request(kind, body)
        kind = examine(kind, request)
        return kind, self.choose(kind, request.model)

    def choose(self, kind: Kind, wanted: str | None) -> str:
        """The model for a job: the one it asks for, or else the first that takes its kind."""
        if wanted is not None:
            candidates = [self.resolve(wanted)]
        else:
            # A model that is known to take the kind comes before one that is still loading.
            candidates = sorted(self.names, key=lambda name: kind == "vision" and not self.kinds(name))
        for name in candidates:
            if kind in (self.kinds(name) or self._possible_kinds(name)):
                return name
        if wanted is not None:
            raise wrong_kind(wanted, kind)
        raise self._not_found(f"No model takes {kind} jobs.")

    def resolve(self, name: str) -> str:
        for candidate in (name, name.removesuffix(THINKING_SUFFIX)):
            if candidate in self.names:
                return candidate
        raise self._not_found(f"There is no model {name!r}.")

    def kinds(self, name: str) -> list[Kind]:
        """Empty until a worker has loaded the model."""
        return next((w.details["kinds"] for w in self._alive if w.model == name and w.details.get("kinds")), [])

    def _possible_kinds(self, name: str) -> tuple[Kind, ...]:
        if not (model := self._configured.get(name)):
            return get_args(Kind)
        if model.engine == "stable-diffusion":
            return ("image",)
        blind = model.engine == "rwkv" or (model.engine == "llama-cpp" and not model.mmproj)
        return ("chat", "completion") if blind else ("chat", "completion", "vision")

    def _not_found(self, message: str) -> InferqError:
        known = f"The models are: {', '.join(self.names)}." if self.names else "No worker has announced a model."
        return InferqError(f"{message} {known}", "model_not_found", "model")

    def supervisors(self, name: str) -> list[Worker]:
        return [row for row in self._alive if row.model == name and is_supervisor(row)]

    def resident(self, name: str) -> bool:
        if supervisors := self.supervisors(name):
            return any(supervisor.details["resident"] for supervisor in supervisors)
        return name not in self._configured or self._configured[name].idle_unload_s is None

    def state(self, name: str) -> str:
        states = {row.state for row in self._alive if row.model == name}
        if any(supervisor.state == "loaded" for supervisor in self.supervisors(name)):
            # One machine's unloading says nothing of the model while another keeps it.
            states.discard("unloading")
        others = (row for row in self._rows if row.model == name and is_supervisor(row) and not row.details["error"])
        if any(row.silent_s < _AWAY_PATIENCE_S for row in others):
            states.discard("failed")
        return next((state for state in _STATES if state in states), "away")

    def load_error(self, name: str) -> InferqError | None:
        """Why the model cannot serve, if all of its workers failed to load it."""
        if self.state(name) != "failed":
            return None
        reason = next(row.details["error"] for row in self._alive if row.model == name and row.state == "failed")
        return InferqError(f"The model {name} could not be loaded: {reason}", "model_load_failed")
