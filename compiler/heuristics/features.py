"""Turns a problem and its candidates into the table of features that a learned model reads.

The tuner's records hold only a problem's features and each trial's parameters. A candidate's
features are derived from those, so one can be added or corrected without measuring again.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeGuard

import numpy as np
from numpy.typing import NDArray

from compiler.heuristics.problem import Problem
from compiler.heuristics.registry import accepting, defaults, scheduler_of
from compiler.heuristics.scheduler import Features
from compiler.heuristics.space import Params, Point
from compiler.ir.graph import Tensor
from compiler.ir.rescaling import without_rescaling

Table: TypeAlias = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class ProblemFeatures:
    """All that a model needs to know of a problem, as plain data that a record can hold."""

    defaults: Mapping[str, Params]  # the rule's parameters for each accepting scheduler, in order
    counts: Features

    @staticmethod
    def of(problem: Problem) -> ProblemFeatures:
        fusion = problem.fusion
        read = [each for each in fusion.inputs if isinstance(each, Tensor)]
        features = {
            "bytes": sum(each.distinct_bytes for each in (*read, *fusion.outputs)),
            "instructions": sum(op.kind.instructions for op in without_rescaling(fusion)),
            "multiprocessors": problem.target.multiprocessors,
        }
        for scheduler in accepting(problem):
            features |= scheduler.features(problem)
        return ProblemFeatures(
            defaults(problem), {name: int(value) for name, value in features.items()}
        )

    @property
    def rule(self) -> Point:
        """The candidate that the rule picks."""
        return Point(*next(iter(self.defaults.items())))

    @property
    def lead(self) -> str:
        """The scheduler whose model ranks the candidates: the first that has parameters."""
        return next((name for name, params in self.defaults.items() if params), self.rule.scheduler)

    def table(self, points: Sequence[Point]) -> Table:
        """A table with a row for each candidate, and a column for each feature.

        It has the problem's features, the candidate's parameters and features, and their ratios to
        those of the rule's candidate, named `.../rule`. `changes` counts the parameters that differ
        from the rule's. NaN stands for a feature that a candidate lacks.
        """
        usual = {
            name: self._candidate_features(Point(name, own)) for name, own in self.defaults.items()
        }
        rows = []
        for point in points:
            row, rule = self._candidate_features(point), usual[point.scheduler]
            for name, value in list(row.items()):
                theirs = rule.get(name)
                if _is_amount(value) and _is_amount(theirs) and "/" not in name:
                    row[f"{name}/rule"] = (value or 0.5) / (theirs or 0.5)
            changes = sum(value != rule.get(name) for name, value in point.params.items())
            row["changes"] = changes + (point.scheduler != self.rule.scheduler)
            rows.append(row)
        table = {name: np.full(len(rows), float(n)) for name, n in self.counts.items()}
        for name, sample in {name: v for row in rows for name, v in row.items()}.items():
            kind = object if isinstance(sample, str) else float
            table[name] = np.array([row.get(name, math.nan) for row in rows], kind)
        return table

    def _candidate_features(self, point: Point) -> dict[str, str | float]:
        derived = scheduler_of(point).candidate_features(self.counts, point.params)
        return {"scheduler": point.scheduler, **point.params, **derived}

    def distance(self, other: Features) -> float:
        """How unlike another problem this is: the sum of its features' absolute log2 ratios."""
        if other.keys() != self.counts.keys():
            return math.inf
        return sum(abs(math.log2((1 + a) / (1 + other[name]))) for name, a in self.counts.items())


def _is_amount(value: object) -> TypeGuard[float]:
    return type(value) in (int, float)
