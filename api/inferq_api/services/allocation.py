"""How much more of each flow a worker should be given. No clock, database or Redis."""

from collections import Counter
from collections.abc import Mapping

from inferq_shared.protocol.fair_share import FairOrder, Flow
from inferq_shared.protocol.jobs import BATCH_PRIORITY


class Load:
    """What one worker holds. It should hold what it runs, and as much again to look ahead in."""

    def __init__(self, worker_id: str, capacity: int) -> None:
        self.worker_id = worker_id
        self.slots = max(1, capacity // 2)
        self._capacity = capacity
        self._held: Counter[Flow] = Counter()
        self.room: Counter[Flow] = Counter()

    def width_of(self, width: int) -> int:
        """However wide a job is, the next one is held beside it, to fill the slots as its sequences end."""
        return min(width, self.slots)

    def add(self, flow: Flow, width: int, number: int = 1) -> None:
        self._held[flow] += self.width_of(width) * number
        self.room[flow] -= self.width_of(width) * number

    def competition(self, flow: Flow) -> tuple[float, float]:
        """Lower where the flow's next job would start sooner."""
        ahead = sum(width for other, width in self._held.items() if other.priority <= flow.priority)
        return ahead / self.slots, self._held.total() / self.slots

    def find_room(self, waiting: Mapping[Flow, int]) -> None:
        """Sets `room`, given the width that waits in each flow. Their order breaks ties."""
        held = self._held
        order = FairOrder({flow: held[flow] + waiting.get(flow, 0) for flow in [*waiting, *held]}, self.slots)
        # What would run at once gets in however full the worker is. So does the next in order, since a runner that
        # cannot preempt would start a less urgent job in its place.
        self.room = order.shares(self.slots + 1) - held
        free = self._capacity - held.total() - self.room.total()
        for flow, share in order.shares(self._capacity).items():
            more = max(0, min(free, share - held[flow] - self.room[flow]))
            # Lines wait for room for a long run, so that neighbours reach one prefix cache together.
            if flow.priority < BATCH_PRIORITY or self.room[flow] or more >= share / 4:
                self.room[flow] += more
                free -= more
