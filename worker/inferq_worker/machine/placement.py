"""A worker's share of the machine."""

from collections.abc import Collection
from dataclasses import dataclass

from inferq_shared.outbound import Network
from inferq_shared.settings import Settings
from inferq_worker.machine.cpus import allowed_cpus, divide_cores, pin_to, usable_cores
from inferq_worker.machine.gpus import gpus_of, needs_cores
from inferq_worker.machine.memory import usable_memory_bytes


@dataclass(frozen=True)
class Share:
    threads: int
    # What the KV cache may take in RAM unless `kv_cache_mb` says otherwise.
    cache_bytes: int
    # The private networks that users' URLs may reach.
    allowed_networks: Collection[Network] = ()
    # The other workers that may use its GPU.
    gpu_neighbours: int = 0


def take_share(settings: Settings, name: str, replica: int) -> Share:
    """Pin this process to the replica's cores, and size it for the case that all its neighbours are busy."""
    model = settings.models[name]
    everywhere = allowed_cpus()
    if cpus := model.cpus_of(replica):
        pin_to(cpus)
    others = [(key, other, index) for key, other in settings.models.items() for index in range(other.replicas)]
    others.remove((name, model, replica))
    neighbours = [other.cpus_of(index) or everywhere for _, other, index in others if needs_cores(other, index)]
    threads = model.threads or divide_cores(usable_cores(), cpus or everywhere, neighbours)
    memory_bytes = usable_memory_bytes()
    if settings.memory_budget_mb:
        memory_bytes = min(memory_bytes, settings.memory_budget_mb * 2**20)
    gpu_neighbours = sum(bool(gpus_of(model, replica) & gpus_of(other, index)) for _, other, index in others)
    return Share(threads, memory_bytes // 4 // (1 + len(others)), settings.allowed_networks, gpu_neighbours)
