"""Runs a plan whose sizes vary, by the variant that suits each call's sizes.

A variant is valid wherever its guards hold, and its parameters were chosen for one bucket of sizes.
A call in a bucket that has no variant yet borrows the nearest valid one. Once the bucket has been
used enough, another process makes its own. A call waits only if no variant is valid, or if the
results must not depend on such timing.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeAlias

from compiler.ir.guards import ALIGNED, bucket_of
from compiler.ir.symbols import Sizes
from compiler.pipeline import Plan, PlanRequest
from compiler.runtime.arrays import Library
from compiler.runtime.build import planning
from compiler.runtime.formulas import test_of
from compiler.runtime.plan_cache import OBSERVERS, remember, without_collections
from compiler.runtime.runner import Run

MAX_VARIANTS = 256  # of one plan; beyond this, the oldest is dropped
_RESERVE = 16  # a variant with a capacity is backed by one for sizes so many times its own
# A bucket borrows for so many calls before its own variant is ordered. Linking a model's variant
# holds up one call for tens of milliseconds, which a bucket that is seldom used would not win back.
CALLS_TO_ORDER = 16
_Values: TypeAlias = tuple[int, ...]  # of the symbols, in their order
# Makes a variant for some sizes, from the plans of the requests if those are made already. Returns
# all the plans that it runs, and a function that takes the symbols' values and then the arguments.
Build: TypeAlias = Callable[[Sizes, Sequence[Plan] | None], tuple[Sequence[Plan], Run]]


@dataclass(frozen=True)
class _Variant:
    run: Run
    is_valid: Callable[..., bool]
    is_own: Callable[..., bool]  # whether some sizes are in its bucket
    example: _Values

    def distance(self, values: _Values) -> float:
        pairs = zip(self.example, values, strict=True)
        return sum(abs(math.log((abs(a) + 1) / (abs(b) + 1))) for a, b in pairs)

    def weight(self, values: _Values) -> float:
        """How many calls a borrowing one counts as. A larger call has more time to lose."""
        pairs = zip(self.example, values, strict=True)
        return max(math.prod((abs(b) + 1) / (abs(a) + 1) for a, b in pairs), 1)


@dataclass(frozen=True)
class _Order:
    """A variant that another process is making."""

    example: _Values
    result: Future[bytes | None]


class Variants:
    """The variants of one plan, which `build` makes from its `requests` as calls need them."""

    def __init__(
        self,
        symbols: Sequence[str],
        requests: Sequence[PlanRequest],
        build: Build,
        library: Library,
    ) -> None:
        self._symbols, self._build, self._library = symbols, build, library
        self._planner = planning.BackgroundPlanner(requests)
        self._variants: list[_Variant] = []
        self._orders: dict[Hashable, _Order] = {}  # by bucket
        self._borrowed: dict[Hashable, float] = {}  # the weight of each bucket's calls so far
        self._reserve: _Order | None = None  # for sizes that are larger than any variant admits
        self._lock = threading.Lock()
        self._settled: dict[Hashable, Run] = {}  # for sizes that have met their own variant

    def runner(self, read: Callable[[Sequence[Any]], _Values]) -> Run:
        """The plan as a function, which calls `read` on its arguments for the symbols' values."""
        settled, find = self._settled.get, self._find
        return lambda *given: (settled(sizes := read(given)) or find(sizes))(sizes, *given)

    def _find(self, values: _Values) -> Run:
        """The function to run for sizes that are not settled."""
        with self._lock:
            if not (own := self._own(values)) and self._may_borrow():
                if borrowed := self._borrow(values):
                    return borrowed.run
                own = self._own(values)
            if own is None:
                with without_collections():
                    own = self._add(values, None)
            remember(self._settled, values, own.run)
            return own.run

    def _own(self, values: _Values) -> _Variant | None:
        for each in self._variants:
            if each.is_own(*values) and each.is_valid(*values):
                return each
        return None

    def _valid(self, values: _Values) -> list[_Variant]:
        return [each for each in self._variants if each.is_valid(*values)]

    def _may_borrow(self) -> bool:
        # The tuner must see each bucket before the script ends.
        return not (OBSERVERS or self._library.is_deterministic()) and self._planner.can_start()

    def _borrow(self, values: _Values) -> _Variant | None:
        """A valid variant of another bucket, or None if the call is to have its own.

        This orders the bucket's own variant when that is due, or else takes delivery of it.
        """
        bucket = (*[(bucket_of(each), not each % ALIGNED) for each in values],)
        if (order := self._orders.get(bucket)) and order.result.done():
            self._take(self._orders.pop(bucket))
            return None
        if not (valid := self._valid(values)) and self._reserve and self._reserve.result.done():
            reserve, self._reserve = self._reserve, None
            self._take(reserve)
            valid = self._valid(values)
        lender = min(valid, key=lambda each: each.distance(values), default=None)
        if lender and not order:
            calls = self._borrowed.get(bucket, 0) + lender.weight(values)
            remember(self._borrowed, bucket, calls)
            if calls >= CALLS_TO_ORDER:
                self._orders[bucket] = self._order(values)
        return lender

    def _order(self, values: _Values) -> _Order:
        return _Order(values, self._planner.start(self._named(values)))

    def _take(self, order: _Order) -> None:
        if (delivered := order.result.result()) and not self._own(order.example):
            with without_collections():
                self._add(order.example, planning.unpack(delivered))

    def _add(self, values: _Values, made: Sequence[Plan] | None) -> _Variant:
        plans, run = self._build(self._named(values), made)
        guards = [plan.guards for plan in plans]
        is_valid = test_of((c for each in guards for c in each.conditions), self._symbols)
        is_own = test_of((c for each in guards for c in each.bucket), self._symbols)
        if len(self._variants) == MAX_VARIANTS:
            del self._variants[0]
            self._settled.clear()
        self._variants.append(_Variant(run, is_valid, is_own, values))
        if not self._reserve and any(each.has_capacity for each in guards) and self._may_borrow():
            larger = (*[each * _RESERVE - 1 for each in values],)
            self._reserve = None if self._valid(larger) else self._order(larger)
        return self._variants[-1]

    def _named(self, values: _Values) -> Sizes:
        return dict(zip(self._symbols, values, strict=True))
