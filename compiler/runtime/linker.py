"""Makes the function that runs one kind of call of a fused function or a definition."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from compiler import pipeline
from compiler.heuristics.choose import IsBuilt
from compiler.heuristics.scheduling import SegmentParams
from compiler.ir.array_spec import ArraySpec
from compiler.ir.dtypes import Number
from compiler.ir.graph import Fusion
from compiler.ir.guards import Guards
from compiler.ir.symbols import Formula, Sizes
from compiler.ir.tf32 import Tf32
from compiler.launch.copies import with_copied_inputs
from compiler.launch.memory import plan_memory
from compiler.launch.program import Program
from compiler.passes.canonicalize import canonicalize
from compiler.passes.concretize import concretize, sizing_inputs
from compiler.passes.precision import float32_matmuls, tf32_settings
from compiler.pipeline import Plan, PlanRequest
from compiler.runtime.arguments import SIGNATURES, Call, device_of
from compiler.runtime.arrays import Array, CuPy
from compiler.runtime.blueprints import Blueprint, scope_of
from compiler.runtime.build import background
from compiler.runtime.capture import capturable
from compiler.runtime.disk import entries, keys
from compiler.runtime.disk.pickling import UncacheableError
from compiler.runtime.originals import Original
from compiler.runtime.overlap import OverlapCheck
from compiler.runtime.patterns import Pattern
from compiler.runtime.plan_cache import announce
from compiler.runtime.replay import Replay
from compiler.runtime.runner import Finish, Run
from compiler.runtime.variants import Made, Variants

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
    numbers: tuple[Any, ...] = ()  # and any arrays that the program itself makes from constants
    fixed: tuple[int, ...] = ()  # the places of the number arguments whose values the trace read
    key: Hashable = None  # for one signature, equal keys mean the same graph and `finish`
    original: Original | None = None


@dataclass(frozen=True)
class TracedCall:
    """A definition, with the call that it was made for."""

    definition: Definition
    call: Call  # with the definition's `numbers` appended, and with formulas for what varies
    sizes: Sizes = field(default_factory=dict)  # the symbols' values in this call
    assumed: tuple[int, ...] = ()  # the guards of the trace

    @property
    def original(self) -> Original | None:
        """The user's own program, with this call's arguments unless this is one of its passes."""
        own = self.definition.original
        return replace(own, arguments=self.call.arguments) if own and not own.training else own

    def pattern(self, count: int | None = None) -> Pattern:
        """What the plan expects of the first `count` arguments, or of all."""
        arguments: Sequence[Any] = self.call.arguments[:count]
        arrays = {n: each for n, each in enumerate(arguments) if isinstance(each, ArraySpec)}
        places = sizing_inputs(self.definition.fusion)
        numbers = {
            n: each for n, each in enumerate(arguments) if n in places or type(each) is Formula
        }
        return Pattern(self.call.library, arrays, numbers, self.assumed)


@dataclass(frozen=True)
class Linker:
    """Plans and links traced calls, with any parameters that were set by hand."""

    params: SegmentParams
    whole: str | None  # a scheduler that must take the entire fusion as one segment
    backward_params: SegmentParams = field(default_factory=dict)

    def runner(self, traced: TracedCall, draw_seed: Callable[[], Array] | None = None) -> Run:
        """The function that launches the kernels of any call of the same kind as this one.

        The result switches to another program for a call in which arguments overlap, or the TF32
        setting has changed.
        """
        library, overlaps = traced.call.library, overlap_check(traced)
        # The user may allow TF32, or stop allowing it, between any two calls.
        follows_tf32 = Tf32.NOWHERE if library.gpu is None else _tf32_settings(traced)

        @functools.cache
        def linked(allows_tf32: Tf32, copied: frozenset[int]) -> Run:
            call = replace(traced.call, allows_tf32=allows_tf32)
            return self._linked(replace(traced, call=call), copied, draw_seed)

        run, may_overlap = (
            linked(follows_tf32 & traced.call.allows_tf32, _NO_COPIES),
            overlaps.is_needed,
        )
        if not (may_overlap or follows_tf32):
            return run
        return lambda *arguments: linked(
            follows_tf32 and follows_tf32 & library.allows_tf32(),
            overlaps(arguments) if may_overlap else _NO_COPIES,
        )(*arguments)

    def _linked(
        self, traced: TracedCall, copied: frozenset[int], draw_seed: Callable[[], Array] | None
    ) -> Run:
        """The function for one setting of TF32, which reads copies of the `copied` arguments."""
        pattern, library = traced.pattern(), traced.call.library
        planner = _FusionPlanner(self, traced, is_announced=self.whole is None and not copied)

        def link(blueprint: Blueprint) -> Run:
            program, finish = _program(blueprint, copied), traced.definition.finish
            run = Replay(program, library, finish, symbols=pattern.symbols, draw_seed=draw_seed).run
            return capturable(run, program, library) if isinstance(library, CuPy) else run

        key = planner.key() if self.whole is None and entries.is_allowed() else None
        return Variants(pattern.symbols, lambda: planner, link, library, key).runner(pattern.reader)

    def fresh_plan(self, traced: TracedCall, arguments: Sequence[object]) -> Plan:
        """A plan whose program copies any of these arguments that overlap a written one."""
        is_built = background.usable_mainloops(waits=traced.call.library.is_deterministic())
        plan = _FusionPlanner(self, traced).plan(traced.sizes, is_built)
        overlaps = overlap_check(traced)
        copied = overlaps(arguments) if overlaps.is_needed else _NO_COPIES
        return replace(plan, program=_program(plan, copied))


class _FusionPlanner:
    """The `Planner` of one traced call."""

    def __init__(self, linker: Linker, traced: TracedCall, is_announced: bool = False) -> None:
        self._whole, self._is_announced = linker.whole, is_announced
        self._call = replace(traced.call, original=traced.original)
        call, fusion = traced.call, traced.definition.fusion
        target = device_of(call.library).target
        # The trace has put the effect of any other argument in the graph.
        arguments = [
            e if isinstance(e, ArraySpec | Formula | Number) else None for e in call.arguments
        ]
        self._request = PlanRequest(
            fusion, arguments, target, linker.params, call.allows_tf32, traced.assumed
        )

    def key(self) -> str | None:
        """The key of its variants on disk. It has only the types of numbers that decide no size."""
        request = self._request
        sizing = set(sizing_inputs(request.fusion))
        arguments = [
            each
            if place in sizing or isinstance(each, ArraySpec | Formula)
            else repr(SIGNATURES[type(each)](each))
            for place, each in enumerate(request.arguments)
        ]
        try:
            graph = keys.graph_hash(request.fusion, arguments)
        except UncacheableError:
            return None
        return keys.key_of(graph, request.params, request.allows_tf32, request.assumed)

    def requests(self) -> list[PlanRequest]:
        return [self._request]

    def blueprint(self, sizes: Sizes, is_built: IsBuilt, made: Made) -> Blueprint:
        plan = made.get(self._request) or self.plan(sizes, is_built)
        if self._is_announced:
            announce(self._request.fusion, self._call, plan.guards.typical)
        return Blueprint(scope_of([plan], sizes), plan.program, plan.assembled)

    def plan(self, sizes: Sizes, is_built: IsBuilt) -> Plan:
        request = self._request
        if self._whole is None:
            return request.plan(sizes, is_built)
        params = request.params.get(0, {})
        return pipeline.plan_whole(
            request.fusion, request.arguments, request.target, self._whole, params
        )


def _program(made: Plan | Blueprint, copied: frozenset[int]) -> Program:
    """A launch program, changed to read copies of the inputs whose positions are in `copied`."""
    return plan_memory(with_copied_inputs(made.assembled, copied)) if copied else made.program


def _tf32_settings(traced: TracedCall) -> Tf32:
    """Those that a call's float32 matmuls follow. Any that only a later variant has are exact."""
    fusion = traced.definition.fusion
    if not any(op.is_matmul or op.generic or op.name == "sum" for op in fusion.operations()):
        return Tf32.NOWHERE
    with Guards(traced.sizes).recording():
        return tf32_settings(
            float32_matmuls(canonicalize(concretize(fusion, traced.call.arguments)))
        )


def overlap_check(traced: TracedCall) -> OverlapCheck:
    fusion = traced.definition.fusion
    written = set(map(fusion.inputs.index, fusion.updates().values()))
    described = enumerate(traced.call.arguments)
    arrays = {place: each for place, each in described if isinstance(each, ArraySpec)}
    return OverlapCheck(arrays, written, traced.call.library, traced.definition.is_read_after)
