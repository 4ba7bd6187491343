"""Which models take jobs, and how each is doing."""

from collections.abc import Collection, Sequence

from inferq_shared.errors import InferqError
from inferq_shared.store.workers import Worker


class Catalog:
    def __init__(self, configured: Collection[str], workers: Sequence[Worker]) -> None:
        self.workers = [worker for worker in workers if worker.alive]
        # A gateway with no models of its own keeps taking jobs for a model whose workers are away.
        announced = self.workers if configured else workers
        self.names = list(dict.fromkeys([*configured, *(worker.model for worker in announced)]))

    def resolve(self, name: str | None) -> str:
        if name is None and self.names:
            return self.names[0]
        if name in self.names:
            return name
        known = f"The models are: {', '.join(self.names)}." if self.names else "No worker has announced a model."
        raise InferqError(f"There is no model {name!r}. {known}" if name else known, "model_not_found", "model")

    def state(self, name: str) -> str:
        states = {worker.state for worker in self.workers if worker.model == name}
        return next((state for state in ("ready", "loading", "failed") if state in states), "away")

    def load_error(self, name: str) -> InferqError | None:
        """Why the model cannot serve, if all of its workers failed to load it."""
        if self.state(name) != "failed":
            return None
        reason = next(worker.details["error"] for worker in self.workers if worker.model == name)
        return InferqError(f"The model {name} could not be loaded: {reason}", "model_load_failed")
