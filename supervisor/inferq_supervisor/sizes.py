"""How much memory a model takes: by its settings, or else by what its workers reported."""

import math
from collections import defaultdict
from typing import NamedTuple, Self

from inferq_shared.errors import InferqError
from inferq_shared.settings import Settings
from inferq_shared.settings.model import gpus_in
from inferq_shared.store.workers import WorkerDetails
from inferq_supervisor.budget import Memory

_RAM = "ram"


class MemoryUse(NamedTuple):
    """What one of a model's workers was last seen to take."""

    device: str | None = None
    memory_bytes: int | None = None
    vram_bytes: int | None = None

    @classmethod
    def of(cls, details: WorkerDetails) -> Self:
        return cls(details.get("device"), details.get("memory_bytes"), details.get("vram_bytes"))


def size_of(settings: Settings, name: str, reported: MemoryUse) -> Memory:
    model = settings.models[name]
    # A model that names no device takes a GPU if there is one, and a budget for VRAM says that there is.
    default_device = reported.device or ("cuda" if settings.vram_budget_mb else "cpu")
    ram_mb, vram_mb = (math.inf if n is None else n / 2**20 for n in (reported.memory_bytes, reported.vram_bytes))
    size: defaultdict[str, float] = defaultdict(float)
    for replica in range(model.replicas):
        gpus = gpus_in(model.named_device(replica) or default_device)
        size[_RAM] += ram_mb if gpus else model.memory_mb or ram_mb
        for gpu in gpus:
            size[gpu] += model.memory_mb or vram_mb
    return size


def budget_for(settings: Settings, sizes: list[Memory]) -> Memory:
    pools = {pool for size in sizes for pool in size}
    limits = {pool: settings.memory_budget_mb if pool == _RAM else settings.vram_budget_mb for pool in pools}
    return {pool: mb for pool, mb in limits.items() if mb}


def require_room(settings: Settings) -> None:
    """Refuse settings by which a model could never fit beside the resident ones."""
    sizes = {name: size_of(settings, name, MemoryUse()) for name in settings.models}
    resident = [name for name, model in settings.models.items() if model.idle_unload_s is None]
    for pool, budget_mb in budget_for(settings, list(sizes.values())).items():
        declared = {name: size[pool] for name, size in sizes.items() if 0 < size.get(pool, 0) < math.inf}
        for name in declared:
            together = [other for other in declared if other == name or other in resident]
            if (needed_mb := sum(declared[other] for other in together)) > budget_mb:
                setting = "memory_budget_mb" if pool == _RAM else "vram_budget_mb"
                raise InferqError(
                    f"{setting} is {budget_mb}, but {' with '.join(together)} takes {needed_mb:.0f} MB. "
                    "Raise it, or set idle_unload_s so that models take turns."
                )
