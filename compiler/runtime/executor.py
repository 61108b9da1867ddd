"""Runs a program on whatever arguments it is given, planning once for each kind of call."""

from __future__ import annotations

import functools
import gc
import operator
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TypeVar

from compiler.errors import InputError, ScheduleError
from compiler.ir.evaluate import evaluate
from compiler.ir.graph import Fusion
from compiler.ir.reference import Values
from compiler.passes.concretize import ArraySpec, sizing_inputs
from compiler.passes.precision import float32_products
from compiler.runtime import background, pipeline
from compiler.runtime.arguments import SIGNATURES, Call, describe_call, device_of
from compiler.runtime.explanation import Explanation, explain
from compiler.runtime.libraries import Array, Library
from compiler.runtime.link import Finish, link
from compiler.runtime.overlap import overlap_check
from compiler.runtime.repeat import Recognizer, never, recognizer

T = TypeVar("T")
_Linked = tuple[Recognizer, Callable[..., Array]]

MAX_PLANS = 4096  # beyond this, the oldest plan is dropped; its kernels stay loaded
_NEVER = 2**31 - 1
_REMEMBERING = threading.Lock()

# Told of each new kind of call before it runs. This is how the tuner sees a script's fusions.
OBSERVERS: list[Callable[[Fusion, Call], None]] = []


@dataclass(frozen=True)
class Definition:
    """A fusion with one input for each of a call's arguments."""

    fusion: Fusion
    finish: Finish
    is_read_after: Callable[[int, int], bool] = lambda read, written: False  # by argument's place


@contextmanager
def without_full_collections() -> Iterator[None]:
    """A graph is many objects that stay alive, and scanning them all would outgrow its size."""
    young, middle, oldest = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        if oldest != _NEVER:  # else another thread is planning too, and will put it back
            gc.set_threshold(young, middle, oldest)
            # The collector runs only as objects are made, which a loop of calls may do only here.
            # These give it a turn, or dropped plans would never be freed.
            _ = [[place] for place in range(young + 1)]


class Executor:
    def __init__(
        self,
        define: Callable[[Sequence[object]], Definition],
        params: pipeline.SegmentParams | None = None,
        whole: str | None = None,
        device: object = None,
    ) -> None:
        """`whole` names the scheduler that is to take the fusion as one segment, if one is."""
        self._define = define
        self._params = _checked_copy({} if params is None else params)
        self._whole, self._device = whole, device
        self._linked: dict[Hashable, _Linked] = {}
        self._first_plans: dict[Hashable, pipeline.Plan] = {}
        self._latest: _Linked = (never, list)

    def run(self, arguments: Sequence[object]) -> Array:
        is_repeat, run = self._latest
        if not is_repeat(arguments):
            try:
                linked = self._linked[(*[SIGNATURES[type(each)](each) for each in arguments],)]
            except (KeyError, RuntimeError):  # a sparse tensor has no strides, for one
                linked = None
            _, run = self._latest = linked or self._link(arguments)
        return run(*arguments)

    def has_linked(self, arguments: Sequence[object]) -> bool:
        return _signature(arguments) in self._linked

    def explain(self, arguments: Sequence[object]) -> Explanation:
        with without_full_collections():
            return explain(self.planned(arguments)[0])

    def planned(self, arguments: Sequence[object]) -> tuple[pipeline.Plan, Library, Finish]:
        """All that `link` needs, for a call with these arguments and the caches as they are now."""
        call = describe_call(arguments, self._device)
        definition = self._define(call.arguments)
        overlaps = overlap_check(definition.fusion, call, definition.is_read_after)
        plan = self._plan(definition, call, bool(overlaps and overlaps(arguments)))
        return plan, call.library, definition.finish

    def define(self, arguments: Sequence[object]) -> Definition:
        return self._define(describe_call(arguments, self._device).arguments)

    def run_beside_evaluator(self, arguments: Sequence[object]) -> tuple[list[Array], list[Values]]:
        """All of the graph's outputs, from the kernels and from the evaluator, with one seed."""
        call = describe_call(arguments, self._device)
        definition, library = replace(self._define(call.arguments), finish=list), call.library
        fusion = pipeline.prepare(definition.fusion, call.arguments)
        seed = library.draw_seed() if fusion.seed else None
        values = [
            library.download(argument) if isinstance(described, ArraySpec) else described
            for argument, described in zip(arguments, call.arguments, strict=True)
        ]
        values += [] if seed is None else [library.download(seed)]
        expected = evaluate(fusion, values)
        return self._build(definition, call, lambda: seed)(*arguments), expected

    def _plan(self, definition: Definition, call: Call, may_overlap: bool = False) -> pipeline.Plan:
        fusion, device = definition.fusion, device_of(call.library)
        if self._whole is None:
            params = {} if may_overlap else self._params  # which number other segments
            first = self._first_plans.get(_without_sizes(call))
            return pipeline.plan(
                fusion, call.arguments, device, params, may_overlap, call.allows_tf32, first
            )
        if may_overlap:
            raise InputError("an input that is updated in place overlaps another: use execute")
        return pipeline.plan_whole(
            fusion, call.arguments, device, self._whole, self._params.get(0, {})
        )

    def _link(self, arguments: Sequence[object]) -> _Linked:
        with without_full_collections():
            call = describe_call(arguments, self._device)
            definition = self._define(call.arguments)
            run = self._build(definition, call)
        if places := sizing_inputs(definition.fusion):
            run = self._by_sizes(definition, operator.itemgetter(*places), arguments, run)
        linked = recognizer(arguments, call), run
        remember(self._linked, _signature(arguments), linked)
        return linked

    def _build(
        self, definition: Definition, call: Call, draw_seed: Callable[[], Array] | None = None
    ) -> Callable[..., Array]:
        library = call.library

        @functools.cache
        def planned(may_overlap: bool, allows_tf32: bool) -> pipeline.Plan:
            return self._plan(definition, replace(call, allows_tf32=allows_tf32), may_overlap)

        @functools.cache
        def linked(may_overlap: bool, allows_tf32: bool) -> Callable[..., Array]:
            plan = planned(may_overlap, allows_tf32)
            self._first_plans.setdefault(_without_sizes(call), plan)
            for wanted in plan.awaited:
                background.start(wanted)
            return link(plan, library, definition.finish, draw_seed=draw_seed)

        run = linked(False, call.allows_tf32)
        overlaps = overlap_check(definition.fusion, call, definition.is_read_after)
        for observe in () if self._whole else OBSERVERS:
            observe(definition.fusion, call)
        has_floats = bool(float32_products(planned(False, call.allows_tf32).fusion))
        if overlaps is None and not (has_floats and library.gpu is not None):
            return run
        # The user may allow TF32, or stop allowing it, between any two calls.
        return lambda *arguments: linked(
            bool(overlaps and overlaps(arguments)),
            library.allows_tf32() if has_floats else call.allows_tf32,
        )(*arguments)

    def _by_sizes(
        self,
        definition: Definition,
        sizes: Callable[[Sequence[object]], Hashable],
        first: Sequence[object],
        run: Callable[..., Array],
    ) -> Callable[..., Array]:
        """Where scalar inputs decide sizes, each set of their values has a plan of its own."""
        runs = {sizes(first): run}

        def dispatch(*arguments: object) -> Array:
            found = runs.get(key := sizes(arguments))
            if found is None:
                found = self._build(definition, describe_call(arguments, self._device))
                remember(runs, key, found)
            return found(*arguments)

        return dispatch


def _signature(arguments: Sequence[object]) -> Hashable:
    """`run` spells this out, which saves it a call."""
    return tuple(SIGNATURES[type(each)](each) for each in arguments)


def _without_sizes(call: Call) -> Hashable:
    return call.library, *(each.dtype for each in call.arguments if isinstance(each, ArraySpec))


def remember(plans: dict[Hashable, T], key: Hashable, plan: T, most: int | None = None) -> None:
    with _REMEMBERING:
        if len(plans) >= (most or MAX_PLANS):
            del plans[next(iter(plans))]
        plans[key] = plan


def _checked_copy(params: pipeline.SegmentParams) -> pipeline.SegmentParams:
    if not isinstance(params, Mapping) or not all(
        type(index) is int and isinstance(each, Mapping) for index, each in params.items()
    ):
        raise ScheduleError(
            f"params must be a dict of dicts, such as {{0: {{'unroll': 2}}}}, not {params!r}"
        )
    return {index: dict(each) for index, each in params.items()}
