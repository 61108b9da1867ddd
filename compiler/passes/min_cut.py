"""Gives each of some nodes one of two labels, at the least total cost, by a minimum cut."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable

_Flows = defaultdict[Hashable, Counter[Hashable]]


class Labelling:
    """The costs of labelling nodes True or False. The labels are the cut's two terminals."""

    def __init__(self) -> None:
        self._room: _Flows = defaultdict(Counter)

    def prefer(self, node: Hashable, label: bool, cost: int) -> None:
        """Adds a cost for giving a node the other label."""
        self.tie(node, label, cost)

    def tie(self, first: Hashable, second: Hashable, cost: int) -> None:
        """Adds a cost for giving two nodes different labels."""
        self.order(first, second, cost)
        self.order(second, first, cost)

    def order(self, first: Hashable, second: Hashable, cost: int) -> None:
        """Adds a cost for labelling one node True and another False."""
        self._room[first][second] += cost
        self._room[second][first] += 0  # so that a search from False finds the edge

    def solve(self) -> dict[Hashable, bool]:
        """The labels of the nodes that have the same one in every cheapest labelling."""
        while False in (before := self._reached(True)):
            path, node = [], False
            while node is not True:
                path.append((before[node], node))
                node = before[node]  # type: ignore[assignment]
            flow = min(self._room[start][end] for start, end in path)
            for start, end in path:
                self._room[start][end] -= flow
                self._room[end][start] += flow
        return dict.fromkeys(before, True) | dict.fromkeys(self._reached(False), False)

    def _reached(self, terminal: bool) -> dict[Hashable, Hashable]:
        """The nodes with room for more flow from True or to False, each with the one before it."""
        before: dict[Hashable, Hashable] = {terminal: terminal}
        queue = list(before)
        for node in queue:
            for other, room in self._room[node].items():
                if other not in before and (room if terminal else self._room[other][node]):
                    before[other] = node
                    queue.append(other)
            if (not terminal) in before:
                break
        return before
