"""The plan cache, which all three frontends use: from a call's arguments to what runs them."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

from compiler.ir.array_spec import ArraySpec
from compiler.ir.graph import Fusion
from compiler.ir.symbols import Formula, Sizes, value_at
from compiler.passes.concretize import with_sizes
from compiler.runtime.arguments import Call
from compiler.runtime.guards import CallGuard, never
from compiler.runtime.originals import Original
from compiler.runtime.runner import Run

T = TypeVar("T")
_OfArguments: TypeAlias = Callable[[Sequence[object]], Hashable]
Signature: TypeAlias = tuple[Any, ...]  # with an item for each argument
# The function that reads the mode, and the plans for each of its results.
_ByMode: TypeAlias = tuple[_OfArguments, dict[Hashable, tuple["Linked", ...]]]
MAX_PLANS = 4096  # beyond this, the oldest plan is dropped; its kernels stay loaded
_MOST_PATTERNS = 64  # for calls that differ only in their sizes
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
    # If it serves other sizes too: a test of the sizes of a call that is otherwise alike.
    fits: CallGuard | None = None
    is_kept: bool = True  # if not, it serves only this call, as under a tracer


class PlanCache:
    """Finds the function for a call by its signature and mode, and compiles one if there is none.

    A plan for the very sizes of a call comes first, and then any whose sizes vary. Most calls are
    like the last, so a caller first tries the guard in `latest`, with no look-up.
    """

    def __init__(
        self,
        signature: Callable[[Sequence[object]], Signature],
        compile_for: Callable[[Sequence[object]], Linked],
    ) -> None:
        self._signature, self._compile_for = signature, compile_for
        self._exact: dict[Hashable, _ByMode] = {}
        self._general: dict[Hashable, _ByMode] = {}  # by the signature without its sizes
        self.latest: tuple[CallGuard, Run] = (never, list)

    def __contains__(self, arguments: Sequence[object]) -> bool:
        return self._known(arguments) is not None

    def find(self, arguments: Sequence[object]) -> Run:
        try:
            linked = self._known(arguments)
        except RuntimeError:  # a sparse tensor has no strides, for one
            linked = None
        linked = linked or self._add(arguments)
        if linked.is_kept:
            self.latest = linked.guard, linked.run
        return linked.run

    def _known(self, arguments: Sequence[object]) -> Linked | None:
        signature = self._signature(arguments)
        if (found := self._exact.get(signature)) and (own := found[1].get(found[0](arguments))):
            return own[0]
        if found := self._general.get(without_sizes(signature)):
            for linked in found[1].get(found[0](arguments), ()):
                if linked.fits and linked.fits(arguments):
                    return linked
        return None

    def _add(self, arguments: Sequence[object]) -> Linked:
        with without_collections():
            linked = self._compile_for(arguments)
        if not linked.is_kept:
            return linked
        key, table = self._signature(arguments), self._general if linked.fits else self._exact
        key = without_sizes(key) if linked.fits else key
        read_mode, by_mode = table.get(key) or (linked.mode, {})
        alike = (linked, *by_mode.get(mode := read_mode(arguments), ()))[:_MOST_PATTERNS]
        remember(table, key, (read_mode, by_mode | {mode: alike}))
        return linked


def without_sizes(signature: Signature) -> Signature:
    """A call's signature, with only the rank of each array, and without the value of any int."""
    return (
        *[
            (each[0], len(each[1]), each[3:]) if type(each) is tuple else type(each) is int or each
            for each in signature
        ],
    )


def announce(fusion: Fusion, call: Call, sizes: Sizes) -> None:
    """Tells the `OBSERVERS` of a new kind of call, with these values in place of its symbols."""
    if OBSERVERS and sizes:
        arguments = tuple(_at(each, sizes) for each in call.arguments)
        original = call.original and _original_at(call.original, sizes)
        fusion = with_sizes(fusion, sizes)
        call = replace(call, arguments=arguments, original=original)
    for observe in OBSERVERS:
        observe(fusion, call)


def _original_at(original: Original, sizes: Sizes) -> Original:
    training = original.training
    training = training and replace(training, whole=with_sizes(training.whole, sizes))
    arguments = tuple(_at(each, sizes) for each in original.arguments)
    return replace(original, arguments=arguments, training=training)


def _at(argument: object, sizes: Sizes) -> object:
    if isinstance(argument, Formula):
        return int(value_at(argument, sizes))
    return argument.at(sizes) if isinstance(argument, ArraySpec) else argument


def with_hooks(run: Callable[..., T]) -> Callable[..., T]:
    """Wraps `run` to call the `BEFORE_CALLS` first, if there are any."""

    def run_after_hooks(*arguments: object) -> T:
        for hook in BEFORE_CALLS:
            hook()
        return run(*arguments)

    return run_after_hooks if BEFORE_CALLS else run


def remember(plans: dict[Hashable, T], key: Hashable, plan: T) -> None:
    """Adds an entry to a bounded dict, from which the oldest one goes if it is full."""
    with _REMEMBERING:
        if key not in plans and len(plans) >= MAX_PLANS:
            del plans[next(iter(plans))]
        plans[key] = plan


@contextmanager
def without_collections() -> Iterator[None]:
    """Suspends the garbage collector, while a fusion is compiled or a variant is linked.

    Collections would scan a graph's many objects again and again, and would make them old. That
    brings on full collections, which take half a second beside a model. This way the graphs that
    are only needed meanwhile die young.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:  # else the user wants it off, or an outer block will put it back
            gc.enable()
