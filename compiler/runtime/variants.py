"""Runs a plan by the best variant that there is so far for each call's sizes.

A variant is valid wherever its guards hold. Its parameters were chosen for one bucket of sizes, and
among the CUTLASS mainloops that were built. A plan for fixed sizes has one bucket.

A call does not wait for a better variant. If its bucket has none, it borrows the nearest valid one.
Another process makes the bucket's own once that has been used enough, and makes a variant again
once a mainloop that it awaits is built. A call waits only if no variant is valid, or if the results
must not depend on such timing. Wherever a variant is wanted, one on disk comes first.
"""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from compiler.errors import BuildError
from compiler.heuristics.choose import IsBuilt
from compiler.ir.guards import ALIGNED, bucket_of
from compiler.ir.symbols import Sizes
from compiler.matmul_cutlass.instantiate import Mainloop
from compiler.pipeline import Plan, PlanRequest
from compiler.runtime.arguments import device_of
from compiler.runtime.arrays import Library
from compiler.runtime.blueprints import Blueprint, Scope
from compiler.runtime.build import background, planning
from compiler.runtime.capture import is_capturing
from compiler.runtime.disk.plans import KeptVariants
from compiler.runtime.formulas import test_of
from compiler.runtime.plan_cache import OBSERVERS, remember, without_collections
from compiler.runtime.runner import Run

MAX_VARIANTS = 256  # of one plan; beyond this, the oldest is dropped
_RESERVE = 16  # a variant with a capacity is backed by one for sizes so many times its own
# A bucket borrows for so many calls before its own variant is ordered. Linking a model's variant
# holds up one call for tens of milliseconds, which a bucket that is seldom used would not win back.
CALLS_TO_ORDER = 16
SECONDS_BETWEEN_LOOKS = 1.0  # at the mainloops that a variant awaits
_Values: TypeAlias = tuple[int, ...]  # of the symbols, in their order
Made: TypeAlias = Mapping[PlanRequest, Plan]


class Planner(Protocol):
    """Makes the variants of one fusion or model."""

    def requests(self) -> Sequence[PlanRequest]:
        """What must be planned for another variant."""

    def blueprint(self, sizes: Sizes, is_built: IsBuilt, made: Made) -> Blueprint:
        """Makes a variant. `made` has the plans of the `requests`, or is empty."""


@dataclass(frozen=True)
class _Order:
    """A variant that another process is making."""

    sizes: Sizes
    requests: Sequence[PlanRequest]
    result: Future[bytes | None]


class _Variant:
    """A linked variant. Its `run` is `linked` itself, unless it awaits mainloops."""

    def __init__(self, scope: Scope, linked: Run, symbols: Sequence[str]) -> None:
        self.scope, self.linked, self.run = scope, linked, linked
        self.is_valid = test_of(scope.conditions, symbols)
        self.is_own = test_of(scope.bucket, symbols)
        self.is_superseded = False
        self.calls = 0  # since the last look at what it awaits
        self.next_look = time.monotonic() + SECONDS_BETWEEN_LOOKS
        self.successor: _Order | None = None


class Variants:
    """The variants of one plan, which are made or loaded as calls need them."""

    def __init__(
        self,
        symbols: Sequence[str],
        planner: Callable[[], Planner],
        link: Callable[[Blueprint], Run],
        library: Library,
        key: str | None,
    ) -> None:
        """`planner` is not called while the variants on disk will do. `key` finds those.

        If there are symbols, a function from `link` takes their values and then the arguments.
        """
        self._symbols, self._planner, self._link, self._library = symbols, planner, link, library
        self.kept = KeptVariants(key, device_of(library).target)
        self._background = planning.BackgroundPlanner()
        self._variants: list[_Variant] = []  # the newest first
        self._orders: dict[Hashable, _Order] = {}  # by bucket
        self._borrowed: dict[Hashable, float] = {}  # the weight of each bucket's calls so far
        self._reserve: _Order | None = None  # for sizes that are larger than any variant admits
        self._lock = threading.Lock()
        self._settled: dict[Hashable, Run] = {}  # for sizes that have met their own variant
        # What a caller holds if the sizes are fixed. It is pointed at each variant in turn, and
        # unlike a function of ours it adds no frame to a call.
        self._latest: Run = functools.partial(list)

    def runner(self, reader: Callable[[], Callable[[Sequence[Any]], _Values]]) -> Run:
        """The plan as a function. What `reader` gives reads the symbols from its arguments."""
        if not self._symbols:
            run = self._find(())
            return run if run is self._variants[0].linked else self._latest
        read, settled, find = reader(), self._settled.get, self._find
        return lambda *given: (settled(sizes := read(given)) or find(sizes))(sizes, *given)

    def _find(self, values: _Values) -> Run:
        """The function to run for sizes that are not settled."""
        with self._lock:
            if not (own := self._own(values)) and self._symbols and self._may_order():
                lender = self._borrow(values)
                if not (own := self._own(values)) and lender:
                    return lender.run
            sizes = self._named(values)
            own = own or self._load_own(sizes) or self._make(sizes, {})
            remember(self._settled, values, own.run)
            return own.run

    def _own(self, values: _Values) -> _Variant | None:
        for each in self._variants:
            if each.is_own(*values) and each.is_valid(*values) and not each.is_superseded:
                return each
        return None

    def _valid(self, values: _Values) -> list[_Variant]:
        return [each for each in self._variants if each.is_valid(*values)]

    def _waits(self) -> bool:
        return bool(background.WAITERS) or self._library.is_deterministic()

    def _may_order(self) -> bool:
        # The tuner must see each bucket before the script ends.
        return not (OBSERVERS or self._waits()) and self._background.can_start()

    def _borrow(self, values: _Values) -> _Variant | None:
        """The nearest valid variant, or None if the call is to wait for its own.

        This orders the bucket's own variant when that is due, or else takes delivery of it.
        """
        bucket, sizes = (*[(bucket_of(n), not n % ALIGNED) for n in values],), self._named(values)
        order = self._orders.get(bucket)
        if order and order.result.done() and not is_capturing(self._library):
            self._take(self._orders.pop(bucket))
            return None
        if not (valid := self._valid(values)):
            if self._reserve and self._reserve.result.done():
                reserve, self._reserve = self._reserve, None
                self._take(reserve)
            valid = self._valid(values) or [*filter(None, [self._load(sizes, Scope.admits)])]
        lender = min(valid, key=lambda each: each.scope.distance(sizes), default=None)
        if lender and not order and not self._own(values):
            calls = self._borrowed.get(bucket, 0) + lender.scope.weight(sizes)
            remember(self._borrowed, bucket, calls)
            is_due = calls >= CALLS_TO_ORDER and not is_capturing(self._library)
            if is_due and not self._load_own(sizes):
                self._orders[bucket] = self._order(sizes)
        return lender

    def _run_awaiting(self, variant: _Variant, *given: Any) -> Any:
        """Runs a variant that awaits mainloops, or else the one that has just superseded it."""
        variant.calls += 1
        is_due = time.monotonic() >= variant.next_look or self._waits()
        # A capture should get the kernels that were warmed up for it, and loading may not be safe.
        if is_due and not is_capturing(self._library):
            values = given[0] if self._symbols else ()
            with self._lock:
                self._look(variant, self._named(values))
            if variant.is_superseded:
                return self._find(values)(*given)
        return variant.linked(*given)

    def _look(self, variant: _Variant, sizes: Sizes) -> None:
        """Takes the next step towards a variant that has the mainloops which this one awaits."""
        scope, calls = variant.scope, variant.calls
        variant.calls, variant.next_look = 0, time.monotonic() + SECONDS_BETWEEN_LOOKS
        if variant.is_superseded:
            return
        successor = None
        if self._waits():
            successor = self._load_own(sizes) or self._make(sizes, {})
        elif (order := variant.successor) and order.result.done():
            successor = self._make(order.sizes, _delivered(order))
        elif self._may_order():
            _ask_for(scope.awaited, calls)
            is_ready = not order and any(map(background.is_cached, scope.awaited))
            if is_ready and not (successor := self._load_own(scope.example)):
                variant.successor = self._order(scope.example)
        if successor:
            self._supersede(variant, successor)

    def _supersede(self, variant: _Variant, successor: _Variant) -> None:
        """Retires a variant. Its kernels stay loaded, since a user's CUDA graph may hold them."""
        variant.is_superseded, variant.run = True, variant.linked
        self._settled.clear()
        # It can still lend itself to the sizes that further guards keep from its successor.
        is_spare = set(successor.scope.conditions) <= set(variant.scope.conditions)
        self._variants = [each for each in self._variants if not (is_spare and each is variant)]

    def _order(self, sizes: Sizes) -> _Order:
        with without_collections():
            requests = self._planner().requests()
            return _Order(sizes, requests, self._background.start(requests, sizes))

    def _take(self, order: _Order) -> None:
        if (made := _delivered(order)) and not self._own((*order.sizes.values(),)):
            self._make(order.sizes, made)

    def _load_own(self, sizes: Sizes) -> _Variant | None:
        if self._waits():  # only the very variant that `_make` would give
            return self._load(sizes, lambda scope, _: scope.example == sizes and not scope.unbuilt)
        return self._load(sizes, Scope.is_for)

    def _load(self, sizes: Sizes, suits: Callable[[Scope, Sizes], bool]) -> _Variant | None:
        with without_collections():
            for blueprint in self.kept.find(sizes, lambda scope: suits(scope, sizes)):
                with suppress(BuildError):  # a kernel is gone, and planning will say why it fails
                    return self._add(blueprint)
        return None

    def _make(self, sizes: Sizes, made: Made) -> _Variant:
        is_built = background.usable_mainloops(waits=self._waits())
        with without_collections():
            blueprint = self._planner().blueprint(sizes, is_built, made)
            variant = self._add(blueprint)
            self.kept.keep(blueprint)
        if blueprint.scope.has_capacity and not self._reserve and self._may_order():
            larger = (*[each * _RESERVE - 1 for each in sizes.values()],)
            self._reserve = None if self._valid(larger) else self._order(self._named(larger))
        return variant

    def _add(self, blueprint: Blueprint) -> _Variant:
        scope = blueprint.scope
        _ask_for(scope.awaited, calls=1)
        variant = _Variant(scope, self._link(blueprint), self._symbols)
        # One that was planned to wait has every mainloop that can be built.
        if scope.awaited and not self._waits():
            variant.run = functools.partial(self._run_awaiting, variant)
        if len(self._variants) == MAX_VARIANTS:
            del self._variants[-1]
            self._settled.clear()
        self._variants.insert(0, variant)
        self._latest.__setstate__((variant.run, (), None, None))  # type: ignore[attr-defined]
        return variant

    def _named(self, values: _Values) -> Sizes:
        return dict(zip(self._symbols, values, strict=True))


def _delivered(order: _Order) -> Made:
    """The plans of a finished order, or none if the other process failed."""
    if (content := order.result.result()) is None:
        return {}
    with without_collections():
        return dict(zip(order.requests, planning.unpack(content), strict=True))


def _ask_for(awaited: Mapping[Mainloop, float], calls: int) -> None:
    """Tells the build queue what so many calls have lost for the lack of each mainloop."""
    for mainloop in sorted(awaited, key=lambda each: -awaited[each]):
        background.start(mainloop, calls * awaited[mainloop])
