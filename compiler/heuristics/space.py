"""A scheduler's parameters: their values, what is valid, and what is worth measuring."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

Setting: TypeAlias = int | str
Params: TypeAlias = Mapping[str, Setting]


@dataclass(frozen=True)
class Point:
    """One candidate for a problem."""

    scheduler: str
    params: Params

    def __hash__(self) -> int:
        return hash((self.scheduler, frozenset(self.params.items())))


@dataclass(frozen=True)
class Knob:
    """One parameter. Integers are listed in order, so that neighbours behave alike."""

    name: str
    values: tuple[Setting, ...]


@dataclass(frozen=True)
class Space:
    knobs: tuple[Knob, ...] = ()
    constraint: Callable[[Params], str | None] = lambda _: None  # why a combination is invalid
    shortlist: Callable[[], list[Params]] | None = None  # the points to search, if not all of them
    complete: Callable[[Params], Params] | None = None  # fills in, if not from the default
    baselines: tuple[Params, ...] = ()  # measured right after the default, so that none is lost to

    @property
    def names(self) -> list[str]:
        return [knob.name for knob in self.knobs]

    def why_invalid(self, params: Params) -> str | None:
        if set(params) != set(self.names):
            return f"the parameters are {self.names}, not {list(params)}"
        for knob in self.knobs:
            value = params[knob.name]
            if type(value) not in (int, str) or value not in knob.values:
                return f"{knob.name} must be one of {list(knob.values)}, not {value!r}"
        return self.constraint(params)

    def points(self) -> list[Params]:
        """The valid points that a search should choose from."""
        points = self.shortlist() if self.shortlist else every_combination(self.knobs)
        return [point for point in points if self.why_invalid(point) is None]


def format_params(params: Params) -> str:
    return " ".join(f"{name}={value}" for name, value in params.items()) or "none"


def every_combination(knobs: tuple[Knob, ...]) -> list[Params]:
    names = [knob.name for knob in knobs]
    combinations = itertools.product(*(knob.values for knob in knobs))
    return [dict(zip(names, values, strict=True)) for values in combinations]
