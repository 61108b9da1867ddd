"""The plan cache, which all three frontends use: from a call's arguments to what runs them."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from compiler import pipeline
from compiler.heuristics.scheduling import SegmentParams
from compiler.ir.graph import Fusion
from compiler.runtime.arguments import Call, device_of
from compiler.runtime.build import background
from compiler.runtime.guards import CallGuard, never
from compiler.runtime.runner import Run

T = TypeVar("T")
_OfArguments: TypeAlias = Callable[[Sequence[object]], Hashable]
MAX_PLANS = 4096  # beyond this, the oldest plan is dropped; its kernels stay loaded
_NEVER = 2**31 - 1
_REMEMBERING = threading.Lock()

# Callbacks for each new kind of call, before it runs. They show the tuner a script's fusions.
OBSERVERS: list[Callable[[Fusion, Call], None]] = []
# Callbacks for the start of each call, with which the tuner stops a script. A call that was linked
# while this list was empty skips them.
BEFORE_CALLS: list[Callable[[], None]] = []


@dataclass(frozen=True)
class Linked:
    """The function that runs one kind of call, with the means to recognize such a call."""

    run: Run
    guard: CallGuard = never  # a quick test that another call is of this kind
    # Reads what the thread has switched on, such as autocast, which is part of a call's kind.
    mode: _OfArguments = lambda arguments: None


class PlanCache:
    """Finds the function for a call by its signature and mode, and compiles one if there is none.

    Most calls are like the last. So a caller first tries the guard in `latest`, with no look-up.
    """

    def __init__(
        self,
        signature: _OfArguments,
        compile_for: Callable[[Sequence[object]], Linked],
        capacity: int | None = None,
    ) -> None:
        self._signature, self._compile_for, self._capacity = signature, compile_for, capacity
        self._kinds: dict[Hashable, tuple[_OfArguments, dict[Hashable, tuple[CallGuard, Run]]]] = {}
        self.latest: tuple[CallGuard, Run] = (never, list)

    def __len__(self) -> int:
        return len(self._kinds)

    def __contains__(self, arguments: Sequence[object]) -> bool:
        return self._signature(arguments) in self._kinds

    def find(self, arguments: Sequence[object]) -> Run:
        try:
            mode, by_mode = self._kinds[self._signature(arguments)]
            found = by_mode[mode(arguments)]
        except (KeyError, RuntimeError):  # a sparse tensor has no strides, for one
            found = None
        _, run = self.latest = found or self._add(arguments)
        return run

    def _add(self, arguments: Sequence[object]) -> tuple[CallGuard, Run]:
        with without_full_collections():
            linked = self._compile_for(arguments)
        signature, found = self._signature(arguments), (linked.guard, linked.run)
        mode, by_mode = self._kinds.get(signature) or (linked.mode, {})
        remember(self._kinds, signature, (mode, by_mode | {mode(arguments): found}), self._capacity)
        return found


class Planner:
    """Plans the fusions of one function or graph, with whatever is tuned and built so far.

    A `family` identifies a fusion whatever its sizes. A family's first plan is remembered, so that
    later plans can prefer the kernels that it has built.
    """

    def __init__(self) -> None:
        self._first_plans: dict[Hashable, pipeline.Plan] = {}

    def plan(
        self, fusion: Fusion, call: Call, family: Hashable, params: SegmentParams
    ) -> pipeline.Plan:
        target, first = device_of(call.library).target, self._first_plans.get(family)
        return pipeline.plan(
            fusion, call.arguments, target, params, background.is_cached, call.allows_tf32, first
        )

    def adopt(self, plan: pipeline.Plan, family: Hashable) -> None:
        """Records that a plan will run, and starts to build the mainloops that it awaits."""
        self._first_plans.setdefault(family, plan)
        for wanted in plan.awaited:
            background.start(wanted)


def announce(fusion: Fusion, call: Call) -> None:
    """Tells the `OBSERVERS` of a new kind of call."""
    for observe in OBSERVERS:
        observe(fusion, call)


def with_hooks(run: Callable[..., T]) -> Callable[..., T]:
    """Wraps `run` to call the `BEFORE_CALLS` first, if there are any."""

    def run_after_hooks(*arguments: object) -> T:
        for hook in BEFORE_CALLS:
            hook()
        return run(*arguments)

    return run_after_hooks if BEFORE_CALLS else run


def remember(plans: dict[Hashable, T], key: Hashable, plan: T, most: int | None = None) -> None:
    """Adds an entry to a bounded dict, from which the oldest one goes if it is full."""
    with _REMEMBERING:
        if key not in plans and len(plans) >= (most or MAX_PLANS):
            del plans[next(iter(plans))]
        plans[key] = plan


@contextmanager
def without_full_collections() -> Iterator[None]:
    """Suspends the garbage collector's full collections, while a fusion is compiled.

    A graph is many long-lived objects, and scanning them again and again would make compile time
    grow faster than the graph.
    """
    young, middle, oldest = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        if oldest != _NEVER:  # else another thread is planning too, and will put it back
            gc.set_threshold(young, middle, oldest)
            # The collector is triggered only by allocations, and a loop of calls may make enough of
            # those only while it plans. These trigger it, or dropped plans would never be freed.
            _ = [[place] for place in range(young + 1)]
