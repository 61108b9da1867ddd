"""Learned models: where they are kept, and how one ranks a problem's candidates.

A model is a list of rules. Each adds to the cost of the candidates that meet all its conditions,
and the cheapest candidate is the prediction. Costs are in percent of a problem's time.

A model scores the problem's own candidates instead of predicting parameters. So it cannot pick an
invalid one, it learns from every trial and not only from the winners, and its ranking can guide the
tuner's search.
"""

from __future__ import annotations

import functools
import json
import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from compiler.files import flaw, learned_directory
from compiler.heuristics.features import ProblemFeatures, Table
from compiler.heuristics.problem import Target
from compiler.heuristics.registry import is_current
from compiler.heuristics.scheduler import Features
from compiler.heuristics.space import Point
from compiler.heuristics.tuned import UnreadableError

FORMAT = 1
SHIPPED = Path(__file__).with_name("defaults")


_COMPARISONS = {"<=": operator.le, ">": operator.gt, "is": operator.eq}


class Condition(NamedTuple):
    """A comparison of one feature with a constant."""

    name: str  # of a column in the table of features
    comparison: str
    value: float | str

    def __str__(self) -> str:
        value = self.value if isinstance(self.value, str) else f"{self.value:,.12g}"
        return f"{self.name} {self.comparison} {value}"

    def holds(self, table: Table) -> NDArray[np.bool_] | bool:
        """Whether each candidate meets the condition. One that lacks the feature does not."""
        column = table.get(self.name)
        if column is None or (column.dtype == object) != (self.comparison == "is"):
            return False
        met: NDArray[np.bool_] = _COMPARISONS[self.comparison](column, self.value)
        return met


@dataclass(frozen=True)
class Rule:
    """A cost that is added to each candidate which meets all the conditions."""

    cost: float
    conditions: tuple[Condition, ...]

    def __str__(self) -> str:
        return f"{self.cost:+6.1f}%  if {' and '.join(map(str, self.conditions))}"


@dataclass(frozen=True)
class Model:
    """A list of rules, with a summary of the trials that it was fitted to."""

    versions: Mapping[str, int]  # of the schedulers whose trials it was fitted to
    problems: int  # how many problems those trials covered
    ranges: Mapping[str, Sequence[int]]  # the minimum and maximum of each problem feature
    rules: tuple[Rule, ...]
    kernels: tuple[str, ...] = ()  # the values of the parameter `kernel` among its trials

    def knows(self, point: Point) -> bool:
        """Whether the model was fitted to trials of this candidate's scheduler and kernel."""
        return point.scheduler in self.versions and point.kernel in (None, *self.kernels)

    def covers(self, features: Features) -> bool:
        """Whether each feature is within a factor of two of the range seen in training."""
        return all(
            low / 2 <= features.get(name, low) <= 2 * high
            for name, (low, high) in self.ranges.items()
        )

    def costs(self, table: Table) -> NDArray[np.float64]:
        total = np.zeros(len(table["scheduler"]))
        for rule in self.rules:
            total += rule.cost * functools.reduce(
                operator.and_, (condition.holds(table) for condition in rule.conditions)
            )
        return total.round(3)

    def rank(self, features: ProblemFeatures, points: Sequence[Point]) -> list[Point]:
        """The candidates that the model `knows`, the cheapest first. Ties keep their order."""
        known = [point for point in points if self.knows(point)]
        if not known:
            return []
        return [known[place] for place in self.costs(features.table(known)).argsort(kind="stable")]

    def as_json(self) -> bytes:
        """The model's file, with a line for each rule so that its diffs are readable."""
        head = {"format": FORMAT, "versions": self.versions, "problems": self.problems}
        head |= {"kernels": self.kernels} if self.kernels else {}
        fields = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in head.items()]
        rules = ",\n  ".join(json.dumps([rule.cost, *rule.conditions]) for rule in self.rules)
        fields += [f'"ranges": {json.dumps(self.ranges)}', f'"rules": [\n  {rules}\n ]']
        return ("{\n " + ",\n ".join(fields) + "\n}\n").encode()


def own_path(device: str, scheduler: str) -> Path:
    """Where a model that the user has trained is kept. `device` is a `Target.folder`."""
    return learned_directory() / device / f"{scheduler}.json"


def shipped_path(arch: str, scheduler: str) -> Path:
    return SHIPPED / arch / f"{scheduler}.json"


def exist_for(target: Target) -> bool:
    """Whether a target has a folder of models, either the user's or shipped."""
    return (
        os.path.isdir(learned_directory() / target.folder) or (SHIPPED / f"{target.arch}").exists()
    )


def model_for(target: Target, features: ProblemFeatures) -> tuple[Model | None, str | None]:
    """The model to use for a problem, and the reason if a model's file was unusable.

    The user's own model is preferred. The shipped one takes over where that does not cover the
    problem's features.
    """
    paths = [own_path(target.folder, features.lead)]
    paths += [shipped_path(target.arch, features.lead)] if target.arch else []
    models, trouble = list[Model](), None
    for path in paths:
        try:
            models += filter(None, [load(path)])
        except UnreadableError as error:
            trouble = f"{error}; `autotune learn` writes it anew"
    covering = (each for each in models if each is models[-1] or each.covers(features.counts))
    return next(covering, None), trouble


def load(path: Path) -> Model | None:
    """The model in a file, or None if there is no file. Raises `UnreadableError` if unusable."""
    try:
        model = _parse(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except UnreadableError as error:
        raise UnreadableError(f"{path} {error}") from None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UnreadableError(f"{path} cannot be read ({flaw(error)})") from None
    for name, version in model.versions.items():
        if not is_current(name, version):
            raise UnreadableError(f"{path} was learned for another version of {name}")
    return model


@functools.lru_cache(maxsize=16)
def _parse(text: bytes) -> Model:
    content = json.loads(text)
    if content["format"] != FORMAT:
        raise UnreadableError(f"has format {content['format']}: upgrade fusetune")
    rules = tuple(
        Rule(float(cost), tuple(_condition(*each) for each in (first, *others)))
        for cost, first, *others in content["rules"]
    )
    ranges = {name: (int(low), int(high)) for name, (low, high) in content["ranges"].items()}
    versions, kernels = dict(content["versions"]), tuple(content.get("kernels", ()))
    return Model(versions, int(content["problems"]), ranges, rules, kernels)


def _condition(name: str, comparison: str, value: float | str) -> Condition:
    if comparison not in _COMPARISONS:
        raise ValueError(f"there is no comparison {comparison!r}")
    return Condition(str(name), comparison, str(value) if comparison == "is" else float(value))
