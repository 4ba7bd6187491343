"""Which models to load and unload so that memory stays within its budgets. No clock, process or database."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

# Megabytes in each pool: "ram", "cuda:0" and so on.
Memory = Mapping[str, float]
Phase = Literal["unloaded", "loading", "loaded", "stopping"]


@dataclass(frozen=True)
class Demand:
    name: str
    # Infinite in a pool where it is not yet known.
    size: Memory
    phase: Phase
    resident: bool = False
    # How long an unloaded model has been wanted. None if it is not.
    waiting_s: float | None = None
    # None while the model has work.
    idle_s: float | None = None
    # How long ago its turn ended. Negative while it lasts.
    overtime_s: float = -1
    # The age of its oldest running job.
    running_s: float = 0


@dataclass
class Plan:
    load: list[str] = field(default_factory=list)
    unload: list[str] = field(default_factory=list)


def plan(demands: Sequence[Demand], budget: Memory) -> Plan:
    """Resident models come first. The others share what is left, in the order that they began to wait."""
    decided = Plan()
    on_demand = [demand for demand in demands if not demand.resident]
    room = {pool: max(1, mb - sum(c.size.get(pool, 0) for c in demands if c.resident)) for pool, mb in budget.items()}

    def short(waiter: Demand, beside: Sequence[Demand]) -> set[str]:
        """The pools that lack room. A model too large for a pool, or of unknown size, has it alone."""
        taken = {pool: sum(other.size.get(pool, 0) for other in beside) for pool in room}
        needs = {pool: mb for pool, mb in waiter.size.items() if pool in room}
        return {pool for pool, mb in needs.items() if taken[pool] and taken[pool] + mb > room[pool]}

    present = [demand for demand in on_demand if demand.phase != "unloaded"]
    absent = [demand for demand in demands if demand.phase == "unloaded"]
    # A resident model's size is already out of `room`, so it waits only for the others to fit in that.
    waiters = [replace(demand, size=dict.fromkeys(demand.size, 0)) for demand in absent if demand.resident]
    wanted = [demand for demand in absent if not demand.resident and demand.waiting_s is not None]
    for waiter in waiters + sorted(wanted, key=lambda demand: -(demand.waiting_s or 0)):
        if not short(waiter, present):
            decided.load.append(waiter.name)
        else:
            staying = [demand for demand in present if demand.phase != "stopping" and demand.name not in decided.unload]
            leaving = sorted((demand for demand in staying if _yields(demand, waiter)), key=_idlest_first)
            kept = [demand for demand in staying if demand not in leaving]
            # Nobody leaves until that makes enough room, and then only those who must.
            if not short(waiter, kept):
                for demand in reversed(leaving):
                    if short(waiter, [*kept, demand]):
                        decided.unload.append(demand.name)
                    else:
                        kept.append(demand)
        # A model that must still wait holds its place, so that smaller ones cannot keep it out.
        present.append(waiter)
    return decided


def _yields(demand: Demand, waiter: Demand) -> bool:
    """A busy model yields after its turn, once the jobs that it was running by then have ended."""
    if demand.phase != "loaded":
        return False
    return demand.idle_s is not None or demand.running_s < min(demand.overtime_s, waiter.waiting_s or 0)


def _idlest_first(demand: Demand) -> tuple[bool, float]:
    return (True, -demand.overtime_s) if demand.idle_s is None else (False, -demand.idle_s)
