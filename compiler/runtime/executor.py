"""Runs a fused function or a definition on any arguments, planning once for each kind of call.

The first call of a kind gets a plan for its very sizes. Sizes that then change become symbols, and
one plan serves all their values.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from compiler import pipeline
from compiler.errors import ScheduleError
from compiler.heuristics.scheduling import SegmentParams
from compiler.ir.array_spec import ArraySpec
from compiler.ir.dtypes import DataType, Number
from compiler.ir.graph import Fusion
from compiler.ir.guards import Guards
from compiler.ir.symbols import Formula, Sizes, Symbol
from compiler.launch.copies import with_copied_inputs
from compiler.launch.memory import plan_memory
from compiler.launch.program import Program
from compiler.passes.canonicalize import canonicalize
from compiler.passes.concretize import concretize, sizing_inputs
from compiler.passes.precision import float32_matmuls
from compiler.pipeline import Plan
from compiler.runtime.arguments import SIGNATURES, Call, describe_call, device_of
from compiler.runtime.arrays import Array, CuPy, Library
from compiler.runtime.build import background
from compiler.runtime.capture import capturable
from compiler.runtime.dynamo import untraced
from compiler.runtime.explanation import Explanation, explain
from compiler.runtime.generalizing import History
from compiler.runtime.gradients import refusing_gradients
from compiler.runtime.guards import call_guard
from compiler.runtime.overlap import OverlapCheck
from compiler.runtime.patterns import Pattern
from compiler.runtime.plan_cache import (
    Linked,
    PlanCache,
    Signature,
    announce,
    remember,
    start_awaited,
    with_hooks,
    without_full_collections,
    without_sizes,
)
from compiler.runtime.runner import Finish, Run, link
from compiler.runtime.variants import Variants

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


@dataclass(frozen=True)
class _Traced:
    """A definition, with the call that it was made for."""

    definition: Definition
    call: Call  # with the definition's `numbers` appended, and with formulas for what varies
    sizes: Sizes = field(default_factory=dict)  # the symbols' values in this call
    assumed: tuple[int, ...] = ()  # the guards of the trace

    def pattern(self, count: int | None = None) -> Pattern:
        """What the plan expects of the first `count` arguments, or of all."""
        arguments: Sequence[Any] = self.call.arguments[:count]
        arrays = {n: each for n, each in enumerate(arguments) if isinstance(each, ArraySpec)}
        sizing = (n for n in sizing_inputs(self.definition.fusion) if n < len(arguments))
        return Pattern(self.call.library, arrays, {n: arguments[n] for n in sizing}, self.assumed)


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

        `whole` names a scheduler that must take the entire fusion as one segment. Such a fusion is
        planned for each set of sizes.
        """
        self._define = define
        self._params = _checked_copy({} if params is None else params)
        self._whole, self._device = whole, device
        self._histories: dict[Hashable, History] = {}  # by the signature without its sizes
        self._built: dict[Hashable, Run] = {}  # by pattern and graph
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
        """The plan that these sizes have or would get, with what is tuned and built by now."""
        with without_full_collections():
            return explain(self._as_run(self._generalized(arguments)[0], arguments))

    def planned(self, arguments: Sequence[object]) -> tuple[Plan, Library, Definition]:
        """Plans for a call's very sizes without building or running it, for `link`.

        It bypasses the plan cache, so the plan reflects what is tuned and built at this moment.
        """
        traced = self._trace(self._describe(arguments), {})
        return self._as_run(traced, arguments), traced.call.library, traced.definition

    def run_for_checking(
        self, arguments: Sequence[object]
    ) -> tuple[Fusion, Finish, list[object], list[Array]]:
        """Runs a call, and returns what is needed to check it against the evaluator.

        That is the prepared graph, its `finish`, the evaluator's arguments with any random seed,
        and all the outputs.
        """
        fixed = self._trace(self._describe(arguments), {})
        definition, call, library = fixed.definition, fixed.call, fixed.call.library
        fusion = pipeline.prepare(definition.fusion, call.arguments, call.allows_tf32)
        seed = library.draw_seed() if fusion.seed else None
        inputs = [
            library.download(argument) if isinstance(described, ArraySpec) else described
            for argument, described in zip(arguments, call.arguments, strict=True)
        ]
        inputs += [] if seed is None else [library.download(seed)]
        traced, _ = self._generalized(arguments)
        traced = replace(traced, definition=replace(traced.definition, finish=list))
        run = self._runner(traced, arguments, lambda: seed)
        return fusion, definition.finish, inputs, run(*arguments)

    def _describe(self, arguments: Sequence[object]) -> Call:
        call = describe_call(arguments, self._device)
        call.library.mode_reader()(arguments)  # this raises under a tracer
        return call

    def _trace(self, call: Call, sizes: Sizes) -> _Traced:
        with Guards(sizes).recording() as guards:
            definition = self._define(call)
        call = replace(call, arguments=(*call.arguments, *definition.numbers))
        return _Traced(definition, call, sizes, guards.conditions)

    def _generalized(self, arguments: Sequence[object]) -> tuple[_Traced, History]:
        """Traces a call with symbols for the sizes that vary, and for ints that decide sizes."""
        call = self._describe(arguments)
        history = self._histories.get(without_sizes(_signature(arguments)))
        history = History.after(None if self._whole else history, call.arguments)
        general, sizes = history.generalized(call.arguments)
        traced = self._trace(replace(call, arguments=general), sizes)
        fusion, described = traced.definition.fusion, list(traced.call.arguments)
        for place in () if self._whole else sizing_inputs(fusion):
            if (
                fusion.inputs[place].dtype is DataType.Int
                and type(value := described[place]) is int
            ):
                sizes[f"k{place}"], described[place] = value, Formula.of(Symbol(f"k{place}"))
        return replace(traced, call=replace(traced.call, arguments=tuple(described))), history

    def _link(self, arguments: Sequence[object]) -> Linked:
        traced, history = self._generalized(arguments)
        kind, numbers = without_sizes(_signature(arguments)), traced.definition.numbers
        whole = traced.pattern()
        key: Any = (
            kind,
            *whole.arrays.values(),
            *whole.numbers.values(),
            traced.assumed,
            traced.definition.key,
        )
        if (built := self._built.get(key)) is None:
            built = self._runner(traced, (*arguments, *numbers))
            remember(self._built, key, built)
        remember(self._histories, kind, history)
        run = (lambda *given: built(*given, *numbers)) if numbers else built
        taken = history.first_sizes(traced.call.arguments)
        pattern = replace(traced.pattern(len(arguments)), taken=taken)
        fits = pattern.test(list(pattern.arrays)) if pattern.is_general else None
        return Linked(
            with_hooks(run), call_guard(arguments, pattern), pattern.library.mode_reader(), fits
        )

    def _runner(
        self,
        traced: _Traced,
        arguments: Sequence[object],
        draw_seed: Callable[[], Array] | None = None,
    ) -> Run:
        """The function that runs any call of the same kind as this one."""
        definition = traced.definition
        tracked = [n for n, each in enumerate(arguments) if getattr(each, "requires_grad", False)]
        if definition.is_detached or not tracked:
            return self._build(traced, draw_seed)
        run = self._build(replace(traced, definition=replace(definition, finish=list)), draw_seed)
        run = refusing_gradients(run, definition.fusion, tracked, traced.call.library.module)
        return lambda *given: definition.finish(run(*given))

    def _build(self, traced: _Traced, draw_seed: Callable[[], Array] | None) -> Run:
        """Plans and links a call.

        The result switches to another program for a call in which arguments overlap, or the TF32
        setting has changed.
        """
        library, overlaps = traced.call.library, _overlap_check(traced)
        # The user may allow TF32, or stop allowing it, between any two calls.
        follows_tf32 = library.gpu is not None and _has_float32_matmuls(traced)

        @functools.cache
        def linked(allows_tf32: bool, copied: frozenset[int]) -> Run:
            call = replace(traced.call, allows_tf32=allows_tf32)
            return self._linked(replace(traced, call=call), copied, draw_seed)

        run, may_overlap = (
            linked(follows_tf32 and traced.call.allows_tf32, _NO_COPIES),
            overlaps.is_needed,
        )
        if not (may_overlap or follows_tf32):
            return run
        return lambda *arguments: linked(
            follows_tf32 and library.allows_tf32(),
            overlaps(arguments) if may_overlap else _NO_COPIES,
        )(*arguments)

    def _linked(
        self, traced: _Traced, copied: frozenset[int], draw_seed: Callable[[], Array] | None
    ) -> Run:
        """The function for one setting of TF32, which reads copies of the `copied` arguments."""
        request, pattern, library = self._request(traced), traced.pattern(), traced.call.library

        def build(sizes: Sizes, made: Sequence[Plan] | None) -> tuple[Sequence[Plan], Run]:
            (plan,) = made or [self._plan(request, sizes)]
            start_awaited(plan)
            program, finish = _program(plan, copied), traced.definition.finish
            run = link(program, library, finish, symbols=pattern.symbols, draw_seed=draw_seed)
            if self._whole is None and not copied:
                announce(request.fusion, traced.call, plan.guards.typical)
            return [plan], capturable(run, program, library) if isinstance(library, CuPy) else run

        if not pattern.symbols:
            return build({}, None)[1]
        return Variants(pattern.symbols, [request], build, library).runner(pattern.reader())

    def _request(self, traced: _Traced) -> pipeline.PlanRequest:
        call, fusion = traced.call, traced.definition.fusion
        target = device_of(call.library).target
        return pipeline.PlanRequest(
            fusion, call.arguments, target, self._params, call.allows_tf32, traced.assumed
        )

    def _plan(self, request: pipeline.PlanRequest, sizes: Sizes) -> Plan:
        if self._whole is None:
            return request.plan(sizes, background.is_cached)
        params = self._params.get(0, {})
        return pipeline.plan_whole(
            request.fusion, request.arguments, request.target, self._whole, params
        )

    def _as_run(self, traced: _Traced, arguments: Sequence[object]) -> Plan:
        """A fresh plan, whose program copies any of these arguments that overlap a written one."""
        plan, overlaps = self._plan(self._request(traced), traced.sizes), _overlap_check(traced)
        copied = overlaps(arguments) if overlaps.is_needed else _NO_COPIES
        return replace(plan, program=_program(plan, copied))


def _signature(arguments: Sequence[object]) -> Signature:
    return (*[SIGNATURES[type(each)](each) for each in arguments],)


def _program(plan: Plan, copied: frozenset[int]) -> Program:
    """A plan's program, changed to read copies of the inputs whose positions are in `copied`."""
    return plan_memory(with_copied_inputs(plan.assembled, copied)) if copied else plan.program


def _has_float32_matmuls(traced: _Traced) -> bool:
    """Whether a call has any. If only a later variant does, those are computed exactly."""
    fusion = traced.definition.fusion
    if not any(op.is_matmul or op.generic or op.name == "sum" for op in fusion.operations()):
        return False
    with Guards(traced.sizes).recording():
        return bool(float32_matmuls(canonicalize(concretize(fusion, traced.call.arguments))))


def _overlap_check(traced: _Traced) -> OverlapCheck:
    fusion = traced.definition.fusion
    written = set(map(fusion.inputs.index, fusion.updates().values()))

    @functools.cache
    def must_be_apart(other: int, target: int) -> bool:
        return other in written or traced.definition.is_read_after(other, target)

    described = enumerate(traced.call.arguments)
    arrays = {place: each for place, each in described if isinstance(each, ArraySpec)}
    return OverlapCheck(arrays, written, traced.call.library, must_be_apart)


def _checked_copy(params: SegmentParams) -> SegmentParams:
    if not isinstance(params, Mapping) or not all(
        type(index) is int and isinstance(each, Mapping) for index, each in params.items()
    ):
        raise ScheduleError(
            f"params must be a dict of dicts, such as {{0: {{'unroll': 2}}}}, not {params!r}"
        )
    return {index: dict(each) for index, each in params.items()}
