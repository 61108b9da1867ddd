"""What learning knows of a problem and its candidates: plain numbers, which records can hold."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from compiler.heuristics.problem import Problem
from compiler.heuristics.registry import SCHEDULERS, accepting
from compiler.heuristics.scheduler import Features
from compiler.heuristics.space import Params, Point, Setting
from compiler.ir.graph import Tensor
from compiler.ir.pointwise import instructions


@dataclass(frozen=True)
class Sketch:
    defaults: Mapping[str, Params]  # of each scheduler that accepts it, in their order
    features: Features

    @staticmethod
    def of(problem: Problem) -> Sketch:
        fusion, schedulers = problem.fusion, accepting(problem)
        read = [each for each in fusion.inputs if isinstance(each, Tensor)]
        features = {
            "bytes": sum(each.distinct_bytes for each in (*read, *fusion.outputs)),
            "instructions": sum(instructions(op.name) for op in fusion.operations()),
            "multiprocessors": problem.target.multiprocessors,
        }
        for scheduler in schedulers:
            features |= scheduler.features(problem)
        defaults = {each.NAME: each.default(problem) for each in schedulers}
        return Sketch(defaults, {name: int(value) for name, value in features.items()})

    @property
    def rule(self) -> Point:
        return Point(*next(iter(self.defaults.items())))

    @property
    def lead(self) -> str:
        """The scheduler whose model decides: the first that has parameters."""
        return next((name for name, params in self.defaults.items() if params), self.rule.scheduler)

    def traits(self, point: Point) -> dict[str, Setting | float]:
        """A candidate's parameters, how they differ from the rule's, and what follows from them."""
        default = self.defaults[point.scheduler]
        traits: dict[str, Setting | float] = {"scheduler": point.scheduler, **point.params}
        for name, value in point.params.items():
            if isinstance(value, int) and isinstance(usual := default.get(name), int):
                traits[f"{name}/rule"] = (value or 0.5) / (usual or 0.5)
        traits["changes"] = sum(value != default.get(name) for name, value in point.params.items())
        return traits | dict(SCHEDULERS[point.scheduler].traits(self.features, point.params))

    def distance(self, other: Features) -> float:
        """From another problem's features, in doublings."""
        if other.keys() != self.features.keys():
            return math.inf
        return sum(abs(math.log2((1 + a) / (1 + other[name]))) for name, a in self.features.items())
