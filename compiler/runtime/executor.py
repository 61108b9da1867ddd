"""Runs a fused function or a definition on any arguments, planning once for each kind of call.

The first call of a kind gets a plan for its very sizes. Sizes that then change become symbols, and
one plan serves all their values.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from compiler import pipeline
from compiler.errors import ScheduleError
from compiler.heuristics.scheduling import SegmentParams
from compiler.ir.array_spec import ArraySpec
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Fusion
from compiler.ir.guards import Guards
from compiler.ir.symbols import Formula, Sizes, Symbol
from compiler.passes.concretize import sizing_inputs
from compiler.pipeline import Plan
from compiler.runtime.arguments import Call, describe_call, signature_of
from compiler.runtime.arrays import Array, Library, library_of
from compiler.runtime.arrays.pytorch import is_traced
from compiler.runtime.dynamo import untraced
from compiler.runtime.explanation import Explanation, explain
from compiler.runtime.generalizing import History
from compiler.runtime.guards import call_guard
from compiler.runtime.linker import Definition, Linker, TracedCall
from compiler.runtime.plan_cache import (
    Linked,
    PlanCache,
    remember,
    with_hooks,
    without_collections,
    without_sizes,
)
from compiler.runtime.runner import Finish, Run


class Executor:
    """Compiles, caches and runs the plans of one fused function or definition."""

    def __init__(
        self,
        define: Callable[[Call], Definition],
        params: SegmentParams | None = None,
        whole: str | None = None,
        device: object = None,
        backward_params: SegmentParams | None = None,
    ) -> None:
        """Takes `define`, which gives the graph for a call, and any parameters set by hand.

        `whole` names a scheduler that must take the entire fusion as one segment. Such a fusion is
        planned for each set of sizes.
        """
        self._define = define
        self._linker = Linker(_checked_copy(params), whole, _checked_copy(backward_params))
        self._device = device
        self._histories: dict[Hashable, History] = {}  # by the signature without its sizes
        self._built: dict[
            Hashable, tuple[Run, tuple[int, ...]]
        ] = {}  # by pattern and graph, with the guards
        self._traced_calls: dict[Hashable, Any] = {}  # those that were made under a tracer
        self.plans = PlanCache(signature_of, self._link)

    def redefined(self, define: Callable[[Call], Definition]) -> Executor:
        """An executor for a program that may have changed. An equal graph keeps its plan."""
        twin = copy.copy(self)
        twin._define, twin.plans = define, PlanCache(signature_of, twin._link)
        twin._traced_calls = {}
        return twin

    @untraced
    def run(self, arguments: Sequence[object]) -> Array:
        guard, run = self.plans.latest
        return (run if guard(arguments) else self.plans.find(arguments))(*arguments)

    def explain(self, arguments: Sequence[object]) -> Explanation:
        """The plan that these sizes have or would get, with what is tuned and built by now."""
        with without_collections():
            traced, _ = self._generalized(arguments)
            if traced.call.tracked and not self._linker.whole:
                call = _autograd().DifferentiableCall(traced, self._linker)
                if call.gives_gradients:
                    explanation: Explanation = call.explain()
                    return explanation
            return explain(self._linker.fresh_plan(traced, arguments))

    def planned(self, arguments: Sequence[object]) -> tuple[Plan, Library, Definition]:
        """Plans for a call's very sizes without building or running it, for `link`.

        It bypasses the plan cache, so the plan reflects what is tuned and built at this moment.
        """
        traced = self._trace(self._describe(arguments), {})
        return self._linker.fresh_plan(traced, arguments), traced.call.library, traced.definition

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
        run = self._linker.runner(traced, lambda: seed)
        return fusion, definition.finish, inputs, run(*arguments)

    def _describe(self, arguments: Sequence[object]) -> Call:
        call = describe_call(arguments, self._device)
        call.library.mode_reader()(arguments)  # this raises under a tracer
        return call

    def _trace(self, call: Call, sizes: Sizes) -> TracedCall:
        with Guards(sizes).recording() as guards:
            definition = self._define(call)
        added = (call.library.describe(e) if library_of(type(e)) else e for e in definition.numbers)
        call = replace(call, arguments=(*call.arguments, *added))
        return TracedCall(definition, call, sizes, guards.conditions)

    def _generalized(self, arguments: Sequence[object]) -> tuple[TracedCall, History]:
        """Traces a call with symbols for the sizes that vary, and for ints that decide sizes."""
        call = self._describe(arguments)
        history = self._histories.get(without_sizes(signature_of(arguments)))
        history = History.after(None if self._linker.whole else history, call.arguments)
        general, sizes = history.generalized(call.arguments)
        traced = self._trace(replace(call, arguments=general), sizes)
        fusion, described = traced.definition.fusion, list(traced.call.arguments)
        for place in () if self._linker.whole else sizing_inputs(fusion):
            if (
                fusion.inputs[place].dtype is DataType.Int
                and type(value := described[place]) is int
                and place not in traced.definition.fixed
            ):
                sizes[f"k{place}"], described[place] = value, Formula.of(Symbol(f"k{place}"))
        return replace(traced, call=replace(traced.call, arguments=tuple(described))), history

    def _link(self, arguments: Sequence[object]) -> Linked:
        if is_traced(arguments):
            call = _autograd().call_under_a_tracer
            return Linked(
                functools.partial(call, self._define, self._linker, self._traced_calls),
                is_kept=False,
            )
        traced, history = self._generalized(arguments)
        kind, numbers = without_sizes(signature_of(arguments)), traced.definition.numbers
        whole = traced.pattern()
        key: Any = (
            kind,
            *whole.arrays.values(),
            *whole.numbers.values(),
            traced.assumed,
            traced.call.tracked,
            traced.definition.key,
        )
        if (found := self._built.get(key)) is None:
            remember(self._built, key, found := self._build(traced))
        built, traced = found[0], replace(traced, assumed=found[1])
        remember(self._histories, kind, history)
        run = (lambda *given: built(*given, *numbers)) if numbers else built
        taken = history.first_sizes(traced.call.arguments[: len(arguments)])
        pattern = traced.pattern(len(arguments))
        fixed: dict[int, Any] = {
            place: traced.call.arguments[place] for place in traced.definition.fixed
        }
        pattern = replace(pattern, numbers={**pattern.numbers, **fixed}, taken=taken)
        fits = pattern.test(list(pattern.arrays)) if pattern.is_general else None
        return Linked(
            with_hooks(run), call_guard(arguments, pattern), pattern.library.mode_reader(), fits
        )

    def _build(self, traced: TracedCall) -> tuple[Run, tuple[int, ...]]:
        """The function for a kind of call, and the guards that its calls must meet."""
        if not traced.call.tracked:
            return self._linker.runner(traced), traced.assumed
        call = _autograd().DifferentiableCall(traced, self._linker)
        return call.runner(), call.conditions


def _autograd() -> Any:
    """The package for gradients and tracers. It imports PyTorch, so it waits for such a call."""
    from compiler.runtime import autograd

    return autograd


def _checked_copy(params: SegmentParams | None) -> SegmentParams:
    params = {} if params is None else params
    if not isinstance(params, Mapping) or not all(
        type(index) is int and isinstance(each, Mapping) for index, each in params.items()
    ):
        raise ScheduleError(
            f"params must be a dict of dicts, such as {{0: {{'unroll': 2}}}}, not {params!r}"
        )
    return {index: dict(each) for index, each in params.items()}
