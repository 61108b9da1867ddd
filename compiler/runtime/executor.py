"""Runs a fused function or a definition on any arguments, planning once for each kind of call.

Each kind of call generates its source anew, and sizes are launch arguments. So no guard on a size
can be forgotten, and two calls share a kernel exactly when their source comes out the same.
"""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from compiler import pipeline
from compiler.errors import ScheduleError
from compiler.heuristics.scheduling import SegmentParams
from compiler.ir.array_spec import ArraySpec
from compiler.ir.dtypes import Number
from compiler.ir.graph import Fusion
from compiler.launch.copies import with_copied_inputs
from compiler.launch.memory import plan_memory
from compiler.launch.program import Program
from compiler.passes.concretize import sizing_inputs
from compiler.passes.precision import float32_matmuls
from compiler.runtime.arguments import SIGNATURES, Call, describe_call, device_of
from compiler.runtime.arrays import Array, CuPy, Library
from compiler.runtime.capture import capturable
from compiler.runtime.dynamo import untraced
from compiler.runtime.explanation import Explanation, explain
from compiler.runtime.gradients import refusing_gradients
from compiler.runtime.guards import call_guard
from compiler.runtime.overlap import OverlapCheck
from compiler.runtime.plan_cache import (
    Linked,
    PlanCache,
    Planner,
    announce,
    remember,
    with_hooks,
    without_full_collections,
)
from compiler.runtime.runner import Finish, Run, link

_NO_COPIES: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Definition:
    """What a frontend gives the executor for one kind of call.

    The fusion has an input for each of the call's arguments, and then one for each of `numbers`.
    """

    fusion: Fusion
    finish: Finish
    # Takes two arguments' positions, and says whether the first is read after the second is
    # written.
    is_read_after: Callable[[int, int], bool] = lambda read, written: False
    is_detached: bool = False  # whether the program itself switches gradients off
    numbers: tuple[Number, ...] = ()
    key: Hashable = None  # for one signature, equal keys mean the same graph and `finish`


class Executor:
    """Compiles, caches and runs the plans of one fused function or definition."""

    def __init__(
        self,
        define: Callable[[Call], Definition],
        params: SegmentParams | None = None,
        whole: str | None = None,
        device: object = None,
    ) -> None:
        """Takes `define`, which gives the graph for a call, and any parameters set by hand.

        `whole` names a scheduler that must take the entire fusion as one segment.
        """
        self._define = define
        self._params = _checked_copy({} if params is None else params)
        self._whole, self._device, self._planner = whole, device, Planner()
        self._built: dict[Hashable, Run] = {}  # by signature and graph
        self.plans = PlanCache(_signature, self._link)

    def redefined(self, define: Callable[[Call], Definition]) -> Executor:
        """An executor for a program that may have changed. An equal graph keeps its plan."""
        twin = copy.copy(self)
        twin._define, twin.plans = define, PlanCache(_signature, twin._link)
        return twin

    @untraced
    def run(self, arguments: Sequence[object]) -> Array:
        guard, run = self.plans.latest
        return (run if guard(arguments) else self.plans.find(arguments))(*arguments)

    def explain(self, arguments: Sequence[object]) -> Explanation:
        with without_full_collections():
            return explain(self.planned(arguments)[0])

    def planned(self, arguments: Sequence[object]) -> tuple[pipeline.Plan, Library, Definition]:
        """Plans a call without building or running it, and returns all that `link` needs.

        It bypasses the plan cache, so the plan reflects what is tuned and built at this moment.
        """
        definition, call = self.define(arguments)
        plan = self._plan(definition, call)
        overlaps = _overlap_check(plan, definition, call)
        copied = overlaps(arguments) if overlaps.is_needed else _NO_COPIES
        return replace(plan, program=_program(plan, copied)), call.library, definition

    def define(self, arguments: Sequence[object]) -> tuple[Definition, Call]:
        """The definition for these arguments, and their `Call` with its `numbers` appended."""
        call = describe_call(arguments, self._device)
        call.library.mode_reader()(arguments)  # this raises under a tracer
        definition = self._define(call)
        return definition, replace(call, arguments=(*call.arguments, *definition.numbers))

    def run_for_checking(
        self, arguments: Sequence[object]
    ) -> tuple[Fusion, Finish, list[object], list[Array]]:
        """Runs a call, and returns what is needed to check it against the evaluator.

        That is the prepared graph, its `finish`, the evaluator's arguments with any random seed,
        and all the outputs.
        """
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

    def _plan(self, definition: Definition, call: Call) -> pipeline.Plan:
        if self._whole is None:
            return self._planner.plan(definition.fusion, call, _family(call), self._params)
        target, params = device_of(call.library).target, self._params.get(0, {})
        return pipeline.plan_whole(definition.fusion, call.arguments, target, self._whole, params)

    def _link(self, arguments: Sequence[object]) -> Linked:
        definition, call = self.define(arguments)
        key, numbers = (_signature(arguments), definition.key), definition.numbers
        if (built := self._built.get(key)) is None:
            built = self._runner(definition, call, (*arguments, *numbers))
            remember(self._built, key, built)
        run = (lambda *given: built(*given, *numbers)) if numbers else built
        return Linked(with_hooks(run), call_guard(arguments, call), call.library.mode_reader())

    def _runner(
        self,
        definition: Definition,
        call: Call,
        arguments: Sequence[object],
        draw_seed: Callable[[], Array] | None = None,
    ) -> Run:
        """The function that runs any call with the same signature as this one."""
        tracked = [n for n, each in enumerate(arguments) if getattr(each, "requires_grad", False)]
        tracked = [] if definition.is_detached else tracked
        finish = definition.finish
        definition = replace(definition, finish=list) if tracked else definition
        run = self._build(definition, call, draw_seed)
        if places := sizing_inputs(definition.fusion):
            run = self._by_sizes(definition, places, arguments, run)
        if not tracked:
            return run
        run = refusing_gradients(run, definition.fusion, tracked, call.library.module)
        return lambda *given: finish(run(*given))

    def _build(
        self, definition: Definition, call: Call, draw_seed: Callable[[], Array] | None = None
    ) -> Run:
        """Plans and links a call.

        The result switches to another program for a call in which arguments overlap, or the TF32
        setting has changed.
        """
        library = call.library

        @functools.cache
        def planned(allows_tf32: bool) -> pipeline.Plan:
            plan = self._plan(definition, replace(call, allows_tf32=allows_tf32))
            self._planner.adopt(plan, _family(call))
            return plan

        @functools.cache
        def linked(allows_tf32: bool, copied: frozenset[int]) -> Run:
            program = _program(planned(allows_tf32), copied)
            run = link(program, library, definition.finish, draw_seed=draw_seed)
            return capturable(run, program, library) if isinstance(library, CuPy) else run

        run, plan = linked(call.allows_tf32, _NO_COPIES), planned(call.allows_tf32)
        if self._whole is None:
            announce(definition.fusion, call)
        overlaps = _overlap_check(plan, definition, call)
        may_overlap = overlaps.is_needed
        # The user may allow TF32, or stop allowing it, between any two calls.
        follows_tf32 = library.gpu is not None and bool(float32_matmuls(plan.fusion))
        if not (may_overlap or follows_tf32):
            return run
        return lambda *arguments: linked(
            library.allows_tf32() if follows_tf32 else call.allows_tf32,
            overlaps(arguments) if may_overlap else _NO_COPIES,
        )(*arguments)

    def _by_sizes(
        self, definition: Definition, places: Sequence[int], first: Sequence[object], run: Run
    ) -> Run:
        """Wraps `run` to keep a plan for each set of values of the scalars that decide sizes.

        `places` has those scalars' positions, and `run` is for their values in `first`.
        """
        sizes = operator.itemgetter(*places)
        first_sizes = sizes(first)

        def compile_for(arguments: Sequence[object]) -> Linked:
            if sizes(arguments) == first_sizes:
                return Linked(run)
            return Linked(self._build(definition, describe_call(arguments, self._device)))

        plans = PlanCache(sizes, compile_for)
        return lambda *arguments: plans.find(arguments)(*arguments)


def _signature(arguments: Sequence[object]) -> Hashable:
    return (*[SIGNATURES[type(each)](each) for each in arguments],)


def _family(call: Call) -> Hashable:
    """The key that calls share if they differ only in sizes: their library and dtypes."""
    return call.library, *(each.dtype for each in call.arguments if isinstance(each, ArraySpec))


def _program(plan: pipeline.Plan, copied: frozenset[int]) -> Program:
    """A plan's program, changed to read copies of the inputs whose positions are in `copied`."""
    return plan_memory(with_copied_inputs(plan.assembled, copied)) if copied else plan.program


def _overlap_check(plan: pipeline.Plan, definition: Definition, call: Call) -> OverlapCheck:
    @functools.cache
    def must_be_apart(other: int, written: int) -> bool:
        return other in plan.program.updated or definition.is_read_after(other, written)

    arrays = [place for place, each in enumerate(call.arguments) if isinstance(each, ArraySpec)]
    return OverlapCheck(plan.program, arrays, call.library, must_be_apart)


def _checked_copy(params: SegmentParams) -> SegmentParams:
    if not isinstance(params, Mapping) or not all(
        type(index) is int and isinstance(each, Mapping) for index, each in params.items()
    ):
        raise ScheduleError(
            f"params must be a dict of dicts, such as {{0: {{'unroll': 2}}}}, not {params!r}"
        )
    return {index: dict(each) for index, each in params.items()}
