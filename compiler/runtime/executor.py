"""Runs a program on whatever arguments it is given, planning once for each kind of call."""

from __future__ import annotations

import copy
import functools
import gc
import operator
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TypeVar

from compiler import pipeline
from compiler.errors import InputError, ScheduleError
from compiler.ir.dtypes import Number
from compiler.ir.graph import Fusion
from compiler.passes.concretize import ArraySpec, sizing_inputs
from compiler.passes.precision import float32_matmuls
from compiler.runtime.arguments import SIGNATURES, Call, describe_call, device_of
from compiler.runtime.arrays import Array, CuPy, Library
from compiler.runtime.build import background
from compiler.runtime.capture import capturable
from compiler.runtime.dynamo import untraced
from compiler.runtime.explanation import Explanation, explain
from compiler.runtime.gradients import refusing_gradients
from compiler.runtime.guards import CallGuard, call_guard, never
from compiler.runtime.link import Finish, link
from compiler.runtime.overlap import overlap_check

T = TypeVar("T")
_Linked = tuple[CallGuard, Callable[..., Array]]
# A kind of call: how to read its library's mode, and what runs it in each mode.
_Kind = tuple[Callable[[Sequence[object]], Hashable], dict[Hashable, _Linked]]

MAX_PLANS = 4096  # beyond this, the oldest plan is dropped; its kernels stay loaded
_NEVER = 2**31 - 1
_REMEMBERING = threading.Lock()

# Told of each new kind of call before it runs. This is how the tuner sees a script's fusions.
OBSERVERS: list[Callable[[Fusion, Call], None]] = []
# Run as each call starts, if they were here when it was linked. This is how it stops the script.
BEFORE_CALLS: list[Callable[[], None]] = []


@dataclass(frozen=True)
class Definition:
    """A fusion with one input for each of a call's arguments, and then for each of `numbers`."""

    fusion: Fusion
    finish: Finish
    is_read_after: Callable[[int, int], bool] = lambda read, written: False  # by argument's place
    is_detached: bool = False  # whether the program itself switches gradients off
    numbers: tuple[Number, ...] = ()
    key: Hashable = None  # the same if the graph and `finish` are, for the same kind of call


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
        define: Callable[[Call], Definition],
        params: pipeline.SegmentParams | None = None,
        whole: str | None = None,
        device: object = None,
    ) -> None:
        """`whole` names the scheduler that is to take the fusion as one segment, if one is."""
        self._define = define
        self._params = _checked_copy({} if params is None else params)
        self._whole, self._device = whole, device
        self._kinds: dict[Hashable, _Kind] = {}  # by signature
        self._first_plans: dict[Hashable, pipeline.Plan] = {}
        self._built: dict[Hashable, Callable[..., Array]] = {}  # by signature and graph
        self.latest: _Linked = (never, list)

    def redefined(self, define: Callable[[Call], Definition]) -> Executor:
        """For a program that may have changed. A graph that comes out the same keeps its plan."""
        twin = copy.copy(self)
        twin._define, twin._kinds, twin.latest = define, {}, (never, list)
        return twin

    @untraced
    def run(self, arguments: Sequence[object]) -> Array:
        guard, run = self.latest
        return (run if guard(arguments) else self.find(arguments))(*arguments)

    def find(self, arguments: Sequence[object]) -> Callable[..., Array]:
        """What runs a call that is not like the latest."""
        try:
            mode, by_mode = self._kinds[(*[SIGNATURES[type(a)](a) for a in arguments],)]
            linked = by_mode[mode(arguments)]
        except (KeyError, RuntimeError):  # a sparse tensor has no strides, for one
            linked = None
        _, run = self.latest = linked or self._link(arguments)
        return run

    def has_linked(self, arguments: Sequence[object]) -> bool:
        return _signature(arguments) in self._kinds

    def explain(self, arguments: Sequence[object]) -> Explanation:
        with without_full_collections():
            return explain(self.planned(arguments)[0])

    def planned(self, arguments: Sequence[object]) -> tuple[pipeline.Plan, Library, Definition]:
        """All that `link` needs, for a call with these arguments and the caches as they are now."""
        definition, call = self.define(arguments)
        overlaps = overlap_check(definition.fusion, call, definition.is_read_after)
        plan = self._plan(definition, call, bool(overlaps and overlaps(arguments)))
        return plan, call.library, definition

    def define(self, arguments: Sequence[object]) -> tuple[Definition, Call]:
        """The graph for these arguments, and the call that it gets."""
        call = describe_call(arguments, self._device)
        call.library.mode_reader()(arguments)  # which refuses a tracer
        definition = self._define(call)
        return definition, replace(call, arguments=(*call.arguments, *definition.numbers))

    def run_for_checking(
        self, arguments: Sequence[object]
    ) -> tuple[Fusion, Finish, list[object], list[Array]]:
        """The call's graph, its `finish`, the evaluator's arguments, and all of its outputs."""
        definition, call = self.define(arguments)
        library = call.library
        fusion = pipeline.prepare(definition.fusion, call.arguments, call.allows_tf32)
        seed = library.draw_seed() if fusion.seed else None
        inputs = [
            library.download(argument) if isinstance(described, ArraySpec) else described
            for argument, described in zip(arguments, call.arguments, strict=True)
        ]
        inputs += [] if seed is None else [library.download(seed)]
        run = self._runner(replace(definition, finish=list), call, arguments, lambda: seed)
        return fusion, definition.finish, inputs, run(*arguments)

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
            definition, call = self.define(arguments)
            signature, numbers = _signature(arguments), definition.numbers
            if (built := self._built.get(key := (signature, definition.key))) is None:
                built = self._runner(definition, call, (*arguments, *numbers))
                remember(self._built, key, built)
        run = (lambda *given: built(*given, *numbers)) if numbers else built
        linked = call_guard(arguments, call), with_hooks(run)
        mode, by_mode = self._kinds.get(signature) or (call.library.mode_reader(), {})
        remember(self._kinds, signature, (mode, by_mode | {mode(arguments): linked}))
        return linked

    def _runner(
        self,
        definition: Definition,
        call: Call,
        arguments: Sequence[object],
        draw_seed: Callable[[], Array] | None = None,
    ) -> Callable[..., Array]:
        """What runs any call with the signature of this one."""
        tracked = [n for n, each in enumerate(arguments) if getattr(each, "requires_grad", False)]
        tracked = [] if definition.is_detached else tracked
        finish = definition.finish
        definition = replace(definition, finish=list) if tracked else definition
        run = self._build(definition, call, draw_seed)
        if places := sizing_inputs(definition.fusion):
            run = self._by_sizes(definition, operator.itemgetter(*places), arguments, run)
        if not tracked:
            return run
        run = refusing_gradients(run, definition.fusion, tracked, call.library.module)
        return lambda *given: finish(run(*given))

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
            run = link(plan, library, definition.finish, draw_seed=draw_seed)
            return capturable(run, plan, library) if isinstance(library, CuPy) else run

        run = linked(False, call.allows_tf32)
        overlaps = overlap_check(definition.fusion, call, definition.is_read_after)
        for observe in () if self._whole else OBSERVERS:
            observe(definition.fusion, call)
        has_floats = bool(float32_matmuls(planned(False, call.allows_tf32).fusion))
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


def with_hooks(run: Callable[..., T]) -> Callable[..., T]:
    def run_after_hooks(*arguments: object) -> T:
        for hook in BEFORE_CALLS:
            hook()
        return run(*arguments)

    return run_after_hooks if BEFORE_CALLS else run


def _signature(arguments: Sequence[object]) -> Hashable:
    """`find` spells this out, which saves it a call."""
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
