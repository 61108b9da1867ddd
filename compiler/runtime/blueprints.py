"""A variant as data, before it is linked: its launch program, and the calls that it suits."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from compiler.heuristics.savings import saving_us
from compiler.ir.symbols import Sizes, value_at
from compiler.launch.program import Program
from compiler.matmul_cutlass.instantiate import Mainloop
from compiler.pipeline import Plan


@dataclass(frozen=True)
class Scope:
    """The sizes and the built mainloops that a variant was planned for."""

    example: Sizes  # the symbols' values in the call that it was made for
    conditions: tuple[int, ...]  # sizes that must not be negative in a call
    bucket: tuple[int, ...]  # sizes that are not negative in its own bucket
    has_capacity: bool  # whether some kernel has room only for sizes up to the bucket's
    mainloops: frozenset[Mainloop]  # those that its kernels have
    unbuilt: frozenset[Mainloop]  # those that it passed over, only because they were not built
    awaited: Mapping[Mainloop, float]  # the preferred ones of those, with the µs that a call loses

    def admits(self, sizes: Sizes) -> bool:
        return _hold(self.conditions, sizes)

    def is_for(self, sizes: Sizes) -> bool:
        """Whether it is valid for some sizes, and its parameters were chosen for their bucket."""
        return _hold(self.bucket, sizes) and self.admits(sizes)

    def distance(self, sizes: Sizes) -> float:
        return sum(abs(math.log(each)) for each in self._ratios(sizes))

    def weight(self, sizes: Sizes) -> float:
        """How many calls a borrowing one counts as. A larger call has more time to lose."""
        return max(math.prod(self._ratios(sizes)), 1)

    def _ratios(self, sizes: Sizes) -> Iterable[float]:
        return ((abs(sizes[name]) + 1) / (abs(own) + 1) for name, own in self.example.items())


@dataclass(frozen=True)
class Blueprint:
    """All that is needed to link a variant."""

    scope: Scope
    program: Program
    assembled: Program  # before its memory is planned, for a call that must copy some inputs
    has_failed: bool = False  # whether the array library stands in for a part that failed to build


def scope_of(plans: Sequence[Plan], sizes: Sizes) -> Scope:
    """The scope of a program that runs these plans. Each is listed as often as it runs."""
    uses = Counter(plans)
    awaited: dict[Mainloop, float] = {}
    for plan, count in uses.items():
        for segment, choice in zip(plan.segments, plan.choices, strict=True):
            if wanted := choice.awaits:
                awaited[wanted] = awaited.get(wanted, 0) + count * saving_us(segment, choice, sizes)
    return Scope(
        sizes,
        tuple(dict.fromkeys(each for plan in uses for each in plan.guards.conditions)),
        tuple(dict.fromkeys(each for plan in uses for each in plan.guards.bucket)),
        any(plan.guards.has_capacity for plan in uses),
        frozenset(each for plan in uses for each in plan.program.mainloops),
        frozenset(each for plan in uses for each in plan.unbuilt),
        awaited,
    )


def _hold(conditions: Iterable[int], sizes: Sizes) -> bool:
    return all(value_at(each, sizes) >= 0 for each in conditions)
