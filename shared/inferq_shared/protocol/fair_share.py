"""The order in which keys and priorities share a worker. The dispatcher and the runners all go by it."""

import heapq
import itertools
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

# A key is sure of one in this many slots, however urgent the other keys' jobs are.
_GUARANTEED_FRACTION = 8


class Flow(NamedTuple):
    """One key's work at one priority. Within it, the oldest goes first."""

    priority: int
    owner: str


class Rank(NamedTuple):
    """The lowest goes first."""

    effective_priority: int
    turn: int
    priority: int


class FairOrder:
    """Max-min fairness among keys within a priority, with a minimum share for each key across priorities."""

    def __init__(self, demand: Mapping[Flow, int], slots: int) -> None:
        """`demand` counts each flow's sequences, running or waiting. Its order breaks ties."""
        self._demand = demand
        self._guaranteed = max(1, slots // _GUARANTEED_FRACTION)
        self._best_priority = min(demand).priority if demand else 0
        # How much more urgent work the same key has.
        self._ahead: dict[Flow, int] = {}
        by_owner: Counter[str] = Counter()
        for flow in sorted(demand):
            self._ahead[flow] = by_owner[flow.owner]
            by_owner[flow.owner] += demand[flow]

    def rank(self, flow: Flow, turn: int) -> Rank:
        """Of the flow's sequence that has `turn` others of the flow before it."""
        if (place := self._ahead[flow] + turn) < self._guaranteed:
            return Rank(self._best_priority, place, flow.priority)
        return Rank(flow.priority, turn, flow.priority)

    def shares(self, size: int) -> Counter[Flow]:
        """How many of the first `size` places go to each flow, the first to get one first."""
        if len(self._demand) == 1:
            return Counter({flow: min(size, count) for flow, count in self._demand.items()})
        lines = (zip(itertools.repeat(flow), range(count)) for flow, count in self._demand.items())
        merged = heapq.merge(*lines, key=lambda place: self.rank(*place))
        return Counter(flow for flow, _ in itertools.islice(merged, size))
