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

_FAILURE = 4  # times the best, which is what a candidate that failed counts as


@dataclass(frozen=True)
class Example:
    """One problem. The rule's choice is its first point."""

    history: History
    features: ProblemFeatures
    points: list[Point]
    lost: Floats  # by each point: 100 times the logarithm of its time over the best
    table: Table

    @staticmethod
    def of(history: History) -> Example | None:
        """None unless it is described as the schedulers now do, and its rule has a rival."""
        features, times, best = history.features, history.times, history.best_us
        if features is None or best is None or features.rule not in times or len(times) < 2:
            return None
        points = [features.rule, *(point for point in times if point != features.rule)]
        try:
            table = features.table(points)
        except (KeyError, ValueError, TypeError, ZeroDivisionError):
            return None
        lost = [100 * math.log((times[point] or _FAILURE * best) / best) for point in points]
        return Example(history, features, points, np.array(lost), table)


def by_scheduler(histories: Iterable[History]) -> dict[str, list[Example]]:
    """Each list is shuffled, in the same way wherever this runs."""
    found = defaultdict(list)
    for example in filter(None, map(Example.of, histories)):
        found[example.features.lead].append(example)
    return {
        name: sorted(examples, key=lambda each: scrambled(each.history.problem))
        for name, examples in sorted(found.items())
    }


def scrambled(name: str) -> tuple[int, str]:
    return zlib.crc32(name.encode()), name


class Batch:
    """Several problems' rows, one after another."""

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
        """For each row, the sum over its problem."""
        return np.repeat(np.add.reduceat(values, self.starts), self.sizes, axis=0)

    def shares(self, scores: Floats) -> Floats:
        """A softmax within each problem."""
        powers = np.exp(scores - np.repeat(np.maximum.reduceat(scores, self.starts), self.sizes))
        shares: Floats = powers / self.totals(powers)
        return shares
