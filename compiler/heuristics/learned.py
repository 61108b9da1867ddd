"""Learned models: where they are kept, and how one ranks a problem's candidates.

A model is a list of rules. Each adds to the cost of the candidates that meet all its conditions,
and the cheapest candidate is the prediction. Costs are in percent of a problem's time.
"""

from __future__ import annotations

import functools
import json
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from compiler.files import learned_directory
from compiler.heuristics.problem import Target
from compiler.heuristics.registry import is_current
from compiler.heuristics.scheduler import Features
from compiler.heuristics.sketch import Sketch
from compiler.heuristics.space import Point
from compiler.heuristics.tuned import UnreadableError

FORMAT = 1
SHIPPED = Path(__file__).with_name("defaults")

COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "<=": operator.le,
    ">": operator.gt,
    "is": operator.eq,
    "is not": operator.ne,
}


class Condition(NamedTuple):
    name: str  # of a feature or a trait
    comparison: str
    value: float | str

    def __str__(self) -> str:
        value = self.value if isinstance(self.value, str) else f"{self.value:,.12g}"
        return f"{self.name} {self.comparison} {value}"

    def holds(self, facts: Mapping[str, object]) -> bool:
        """Never, of a candidate that has no such trait."""
        fact = facts.get(self.name)
        is_alike = fact is not None and isinstance(fact, str) == isinstance(self.value, str)
        return is_alike and COMPARISONS[self.comparison](fact, self.value)


@dataclass(frozen=True)
class Rule:
    cost: float
    conditions: tuple[Condition, ...]

    def __str__(self) -> str:
        return f"{self.cost:+6.1f}%  if {' and '.join(map(str, self.conditions))}"


@dataclass(frozen=True)
class Model:
    versions: Mapping[str, int]  # of the schedulers whose trials it was fitted to
    problems: int  # how many those were of
    ranges: Mapping[str, Sequence[int]]  # the least and the most of each of their features
    rules: tuple[Rule, ...]

    def covers(self, features: Features) -> bool:
        """Whether no feature is more than a factor of two beyond those that it has seen."""
        return all(
            low / 2 <= features.get(name, low) <= 2 * high
            for name, (low, high) in self.ranges.items()
        )

    def rank(self, sketch: Sketch, points: Sequence[Point]) -> list[Point]:
        """The best first. Equals keep their order."""
        features, rules = sketch.features, []
        for rule in self.rules:  # most are decided by the problem alone
            if all(each.holds(features) for each in rule.conditions if each.name in features):
                rules.append((rule.cost, [c for c in rule.conditions if c.name not in features]))

        def cost(point: Point) -> float:
            traits = sketch.traits(point)
            met = (cost for cost, others in rules if all(c.holds(traits) for c in others))
            return round(sum(met), 3)

        return sorted((point for point in points if point.scheduler in self.versions), key=cost)

    def as_json(self) -> bytes:
        """With a line for each rule, so that a change can be read."""
        head = {"format": FORMAT, "versions": self.versions, "problems": self.problems}
        fields = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in head.items()]
        rules = ",\n  ".join(json.dumps([rule.cost, *rule.conditions]) for rule in self.rules)
        fields += [f'"ranges": {json.dumps(self.ranges)}', f'"rules": [\n  {rules}\n ]']
        return ("{\n " + ",\n ".join(fields) + "\n}\n").encode()


def own_path(device: str, scheduler: str) -> Path:
    """`device` is a target's folder."""
    return learned_directory() / device / f"{scheduler}.json"


def shipped_path(arch: str, scheduler: str) -> Path:
    return SHIPPED / arch / f"{scheduler}.json"


def exist_for(target: Target) -> bool:
    return (
        os.path.isdir(learned_directory() / target.folder) or (SHIPPED / f"{target.arch}").exists()
    )


def model_for(target: Target, sketch: Sketch) -> tuple[Model | None, str | None]:
    """The user's own, unless the problem is unlike all that it saw and there is a shipped one.

    With it comes the reason why any was passed over that cannot be used.
    """
    paths = [own_path(target.folder, sketch.lead)]
    paths += [shipped_path(target.arch, sketch.lead)] if target.arch else []
    models, trouble = list[Model](), None
    for path in paths:
        try:
            models += filter(None, [load(path)])
        except UnreadableError as error:
            trouble = f"{error}; `autotune learn` writes it anew"
    covering = (each for each in models if each is models[-1] or each.covers(sketch.features))
    return next(covering, None), trouble


def load(path: Path) -> Model | None:
    try:
        model = _parse(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except UnreadableError as error:
        raise UnreadableError(f"{path} {error}") from None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UnreadableError(f"{path} cannot be read ({error!r})") from None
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
        Rule(float(cost), tuple(_condition(*each) for each in conditions))
        for cost, *conditions in content["rules"]
    )
    ranges = {name: (int(low), int(high)) for name, (low, high) in content["ranges"].items()}
    return Model(dict(content["versions"]), int(content["problems"]), ranges, rules)


def _condition(name: str, comparison: str, value: float | str) -> Condition:
    if comparison not in COMPARISONS:
        raise ValueError(f"there is no comparison {comparison!r}")
    return Condition(str(name), comparison, value if isinstance(value, str) else float(value))
