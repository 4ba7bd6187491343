"""Which models to load and unload so that memory stays within its budgets. No clock, process or database."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

# Megabytes in each pool: "ram", "cuda:0" and so on.
Memory = Mapping[str, float]
Phase = Literal["unloaded", "loading", "loaded", "stopping"]


@dataclass(frozen=True)
class Claim:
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


def plan(claims: Sequence[Claim], budget: Memory) -> Plan:
    """Resident models come first. The others share what is left, in the order that they began to wait."""
    decided = Plan()
    guests = [claim for claim in claims if not claim.resident]
    room = {pool: max(1, mb - sum(c.size.get(pool, 0) for c in claims if c.resident)) for pool, mb in budget.items()}

    def short(waiter: Claim, beside: Sequence[Claim]) -> set[str]:
        """The pools that lack room. A model too large for a pool, or of unknown size, has it alone."""
        taken = {pool: sum(other.size.get(pool, 0) for other in beside) for pool in room}
        needs = {pool: mb for pool, mb in waiter.size.items() if pool in room}
        return {pool for pool, mb in needs.items() if taken[pool] and taken[pool] + mb > room[pool]}

    present = [claim for claim in guests if claim.phase != "unloaded"]
    absent = [claim for claim in claims if claim.phase == "unloaded"]
    # A resident model's size is already out of `room`, so it waits only for the others to fit in that.
    waiters = [replace(claim, size=dict.fromkeys(claim.size, 0)) for claim in absent if claim.resident]
    wanted = [claim for claim in absent if not claim.resident and claim.waiting_s is not None]
    for waiter in waiters + sorted(wanted, key=lambda claim: -(claim.waiting_s or 0)):
        if not short(waiter, present):
            decided.load.append(waiter.name)
        else:
            staying = [claim for claim in present if claim.phase != "stopping" and claim.name not in decided.unload]
            leaving = sorted((claim for claim in staying if _yields(claim, waiter)), key=_idlest_first)
            kept = [claim for claim in staying if claim not in leaving]
            # Nobody leaves until that makes enough room, and then only those who must.
            if not short(waiter, kept):
                for claim in reversed(leaving):
                    if short(waiter, [*kept, claim]):
                        decided.unload.append(claim.name)
                    else:
                        kept.append(claim)
        # A model that must still wait holds its place, so that smaller ones cannot keep it out.
        present.append(waiter)
    return decided


def _yields(claim: Claim, waiter: Claim) -> bool:
    """A busy model yields after its turn, once the jobs that it was running by then have ended."""
    if claim.phase != "loaded":
        return False
    return claim.idle_s is not None or claim.running_s < min(claim.overtime_s, waiter.waiting_s or 0)


def _idlest_first(claim: Claim) -> tuple[bool, float]:
    return (True, -claim.overtime_s) if claim.idle_s is None else (False, -claim.idle_s)
