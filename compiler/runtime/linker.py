"""Makes the function that runs one kind of call of a fused function or a definition."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from compiler import pipeline
from compiler.heuristics.scheduling import SegmentParams
from compiler.ir.array_spec import ArraySpec
from compiler.ir.dtypes import Number
from compiler.ir.graph import Fusion
from compiler.ir.guards import Guards
from compiler.ir.symbols import Sizes
from compiler.launch.copies import with_copied_inputs
from compiler.launch.memory import plan_memory
from compiler.launch.program import Program
from compiler.passes.canonicalize import canonicalize
from compiler.passes.concretize import concretize, sizing_inputs
from compiler.passes.precision import float32_matmuls
from compiler.pipeline import Plan
from compiler.runtime.arguments import Call, device_of
from compiler.runtime.arrays import Array, CuPy
from compiler.runtime.build import background
from compiler.runtime.capture import capturable
from compiler.runtime.gradients import refusing_gradients
from compiler.runtime.overlap import OverlapCheck
from compiler.runtime.patterns import Pattern
from compiler.runtime.plan_cache import (
    announce,
    start_awaited,
)
from compiler.runtime.replay import Replay
from compiler.runtime.runner import Finish, Run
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
class TracedCall:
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


@dataclass(frozen=True)
class Linker:
    """Plans and links traced calls, with any parameters that were set by hand."""

    params: SegmentParams
    whole: str | None  # a scheduler that must take the entire fusion as one segment

    def runner(
        self,
        traced: TracedCall,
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

    def _build(self, traced: TracedCall, draw_seed: Callable[[], Array] | None) -> Run:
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
        self, traced: TracedCall, copied: frozenset[int], draw_seed: Callable[[], Array] | None
    ) -> Run:
        """The function for one setting of TF32, which reads copies of the `copied` arguments."""
        request, pattern, library = self._request(traced), traced.pattern(), traced.call.library

        def build(sizes: Sizes, made: Sequence[Plan] | None) -> tuple[Sequence[Plan], Run]:
            (plan,) = made or [self._plan(request, sizes)]
            start_awaited(plan)
            program, finish = _program(plan, copied), traced.definition.finish
            run = Replay(program, library, finish, symbols=pattern.symbols, draw_seed=draw_seed).run
            if self.whole is None and not copied:
                announce(request.fusion, traced.call, plan.guards.typical)
            return [plan], capturable(run, program, library) if isinstance(library, CuPy) else run

        if not pattern.symbols:
            return build({}, None)[1]
        return Variants(pattern.symbols, [request], build, library).runner(pattern.reader())

    def _request(self, traced: TracedCall) -> pipeline.PlanRequest:
        call, fusion = traced.call, traced.definition.fusion
        target = device_of(call.library).target
        return pipeline.PlanRequest(
            fusion, call.arguments, target, self.params, call.allows_tf32, traced.assumed
        )

    def _plan(self, request: pipeline.PlanRequest, sizes: Sizes) -> Plan:
        if self.whole is None:
            return request.plan(sizes, background.is_cached)
        params = self.params.get(0, {})
        return pipeline.plan_whole(
            request.fusion, request.arguments, request.target, self.whole, params
        )

    def fresh_plan(self, traced: TracedCall, arguments: Sequence[object]) -> Plan:
        """A plan whose program copies any of these arguments that overlap a written one."""
        plan, overlaps = self._plan(self._request(traced), traced.sizes), _overlap_check(traced)
        copied = overlaps(arguments) if overlaps.is_needed else _NO_COPIES
        return replace(plan, program=_program(plan, copied))


def _program(plan: Plan, copied: frozenset[int]) -> Program:
    """A plan's program, changed to read copies of the inputs whose positions are in `copied`."""
    return plan_memory(with_copied_inputs(plan.assembled, copied)) if copied else plan.program


def _has_float32_matmuls(traced: TracedCall) -> bool:
    """Whether a call has any. If only a later variant does, those are computed exactly."""
    fusion = traced.definition.fusion
    if not any(op.is_matmul or op.generic or op.name == "sum" for op in fusion.operations()):
        return False
    with Guards(traced.sizes).recording():
        return bool(float32_matmuls(canonicalize(concretize(fusion, traced.call.arguments))))


def _overlap_check(traced: TracedCall) -> OverlapCheck:
    fusion = traced.definition.fusion
    written = set(map(fusion.inputs.index, fusion.updates().values()))
    described = enumerate(traced.call.arguments)
    arrays = {place: each for place, each in described if isinstance(each, ArraySpec)}
    return OverlapCheck(arrays, written, traced.call.library, traced.definition.is_read_after)
