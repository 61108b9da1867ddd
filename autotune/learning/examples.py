"""Recorded problems as arrays, with a row for each candidate that was measured."""

from __future__ import annotations

import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from autotune.records.history import History
from compiler.heuristics.features import ProblemFeatures, Table
from compiler.heuristics.space import Point
from compiler.lazy import cached_property

Floats: TypeAlias = NDArray[np.float64]

# A candidate that failed counts as this many times as slow as the best.
_FAILURE = 4


@dataclass(frozen=True)
class Example:
    """One problem's measured candidates, to learn from. The rule's choice is the first point."""

    history: History
    features: ProblemFeatures
    points: list[Point]
    lost: Floats  # for each point, 100 * log(time / best): about the percent that it loses
    table: Table

    @staticmethod
    def of(history: History) -> Example | None:
        """The example for a problem's history, or None if nothing can be learned from it.

        The history needs features that the schedulers can read, and trials of the rule's choice and
        of at least one other point.
        """
        features, times, best = history.features, history.times, history.best_us
        if features is None or best is None or features.rule not in times or len(times) < 2:
            return None
        points = [features.rule, *(point for point in times if point != features.rule)]
        try:
            # Records hold only the problem's features. Each candidate's are derived here, so one
            # can be added or corrected without measuring again.
            table = features.table(points)
        except (KeyError, ValueError, TypeError, ZeroDivisionError):
            return None
        lost = [100 * math.log((times[point] or _FAILURE * best) / best) for point in points]
        return Example(history, features, points, np.array(lost), table)


def by_scheduler(histories: Iterable[History]) -> dict[str, list[Example]]:
    """The usable examples, grouped by the scheduler whose model decides them.

    Each list is shuffled, in the same way on every machine.
    """
    found = defaultdict(list)
    for example in filter(None, map(Example.of, histories)):
        found[example.features.lead].append(example)
    return {
        name: sorted(examples, key=lambda each: scrambled(each.history.problem))
        for name, examples in sorted(found.items())
    }


def scrambled(name: str) -> tuple[int, str]:
    """A sort key that gives names a pseudo-random but reproducible order."""
    return zlib.crc32(name.encode()), name


class Batch:
    """The rows of several examples, concatenated so that NumPy can work on all at once."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self.examples, self.sizes = examples, np.array([len(each.points) for each in examples])
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.lost = np.concatenate([each.lost for each in examples])

    @cached_property
    def table(self) -> Table:
        names = sorted({name for each in self.examples for name in each.table})
        return {
            name: np.concatenate(
                [each.table.get(name, np.full_like(each.lost, math.nan)) for each in self.examples]
            )
            for name in names
        }

    def totals(self, values: NDArray[Any]) -> Floats:
        """For each row, the sum of `values` over all the rows of its problem."""
        return np.repeat(np.add.reduceat(values, self.starts), self.sizes, axis=0)

    def shares(self, scores: Floats) -> Floats:
        """The softmax of `scores` within each problem."""
        powers = np.exp(scores - np.repeat(np.maximum.reduceat(scores, self.starts), self.sizes))
        shares: Floats = powers / self.totals(powers)
        return shares
