"""A runner's waiting work, in the order of fair shares."""

import bisect
import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from inferq_shared.protocol.fair_share import FairOrder, Flow

Item = TypeVar("Item")


class FairQueue(Generic[Item]):
    def __init__(self, slots: int, age: Callable[[Item], Any]) -> None:
        """`age` sorts a flow's items, the oldest first."""
        self._slots = slots
        self._age = age
        self._flows: dict[Flow, list[Item]] = {}
        self._clock = itertools.count(1)
        self._served_at: dict[str, int] = {}

    def __bool__(self) -> bool:
        return bool(self._flows)

    def add(self, flow: Flow, item: Item) -> None:
        bisect.insort(self._flows.setdefault(flow, []), item, key=self._age)

    def remove(self, flow: Flow, item: Item, *, served: bool = False) -> None:
        self._flows[flow].remove(item)
        if not self._flows[flow]:
            del self._flows[flow]
        if served:
            self._served_at[flow.owner] = next(self._clock)

    def order(self, running: Counter[Flow]) -> FairOrder:
        return FairOrder(running + Counter({flow: len(items) for flow, items in self._flows.items()}), self._slots)

    def items_of(self, flow: Flow) -> list[Item]:
        """The oldest first."""
        return self._flows[flow]

    def furthest_over_share(self, running: Counter[Flow]) -> Flow:
        order = self.order(running)
        return max(+running, key=lambda flow: order.rank(flow, running[flow] - 1))

    def displaced_by(self, flow: Flow, running: Counter[Flow]) -> Flow | None:
        """The running flow that should give up a slot to this waiting one, if any."""
        order, last = self.order(running), self.furthest_over_share(running)
        return last if order.rank(last, running[last] - 1) > order.rank(flow, running[flow]) else None

    def heads(self, running: Counter[Flow]) -> list[Item]:
        """Each flow's oldest item, the next to run first. Keys that tie take turns."""
        order = self.order(running)
        flows = sorted(self._flows, key=lambda f: (order.rank(f, running[f]), self._served_at.get(f.owner, 0)))
        return [self._flows[flow][0] for flow in flows]
