"""A scheduler's parameters: their values, what is valid, and what is worth measuring."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from compiler.matmul_cutlass.instantiate import Mainloop

KERNEL_PARAMETER = "kernel"  # which tells apart the schedulers that share a name
Setting: TypeAlias = int | str
Params: TypeAlias = Mapping[str, Setting]
Family: TypeAlias = tuple[str, frozenset[str]]  # a scheduler, and the names of some parameters


@dataclass(frozen=True)
class Point:
    """One candidate for a problem: a scheduler's name, and values for its parameters."""

    scheduler: str
    params: Params

    def __hash__(self) -> int:
        return hash((self.scheduler, frozenset(self.params.items())))

    @property
    def kernel(self) -> Setting | None:
        return self.params.get(KERNEL_PARAMETER)

    @property
    def family(self) -> Family:
        """The scheduler and its parameters' names. Points of a family differ only in values."""
        return self.scheduler, frozenset(self.params)


@dataclass(frozen=True)
class Knob:
    """A parameter and its values. Integers are in order, so that neighbours behave alike."""

    name: str
    values: tuple[Setting, ...]


@dataclass(frozen=True)
class Space:
    """One scheduler's search space for one problem."""

    knobs: tuple[Knob, ...] = ()
    constraint: Callable[[Params], str | None] = lambda _: None  # why a combination is invalid
    shortlist: Callable[[], list[Params]] | None = None  # the points to search, if not all of them
    # Fills in the parameters that a user left out, if the default's values would not do.
    complete: Callable[[Params], Params] | None = None
    # The tuner measures these right after the default, even if they are not on the shortlist.
    baselines: Callable[[], list[Params]] = list
    # The CUTLASS mainloop that some parameters need, which is too slow to build during a call.
    mainloop: Callable[[Params], Mainloop | None] = lambda _: None
    is_preferred: bool = True  # whether the rule picks it among the schedulers of its name

    def why_invalid(self, params: Params) -> str | None:
        return why_out_of_range(self.knobs, params) or self.constraint(params)

    def points(self) -> list[Params]:
        """The valid points that a search should choose from."""
        points = self.shortlist() if self.shortlist else every_combination(self.knobs)
        return [point for point in points if self.why_invalid(point) is None]


def why_out_of_range(knobs: tuple[Knob, ...], params: Params) -> str | None:
    """Why `params` is not exactly one allowed value for each knob, or None."""
    if set(params) != set(names := [knob.name for knob in knobs]):
        return f"the parameters are {names}, not {list(params)}"
    for knob in knobs:
        value = params[knob.name]
        if type(value) not in (int, str) or value not in knob.values:
            return f"{knob.name} must be one of {list(knob.values)}, not {value!r}"
    return None


def format_params(params: Params) -> str:
    return " ".join(f"{name}={value}" for name, value in params.items()) or "none"


def every_combination(knobs: tuple[Knob, ...]) -> list[Params]:
    names = [knob.name for knob in knobs]
    combinations = itertools.product(*(knob.values for knob in knobs))
    return [dict(zip(names, values, strict=True)) for values in combinations]
