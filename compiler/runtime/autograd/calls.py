"""Turns a user's call, with tensors that require gradients or under a tracer, into a pure one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch

from compiler.errors import InputError, NoGradientError
from compiler.ir.array_spec import ArraySpec
from compiler.ir.graph import Fusion, Scalar
from compiler.ir.guards import Guards
from compiler.lazy import cached_property
from compiler.passes.autodiff import tracked_values
from compiler.passes.concretize import sizing_inputs
from compiler.passes.pure import purify, rank_of, with_custom_gradients
from compiler.runtime.arguments import SIGNATURES, Call
from compiler.runtime.arrays import Array, PyTorch
from compiler.runtime.arrays.pytorch import tracked_places
from compiler.runtime.autograd.pure_function import PureFunction, PurifiedFunction, Step, is_leaf
from compiler.runtime.autograd.sizes import Symbols, hint, hold
from compiler.runtime.explanation import Explanation, explain
from compiler.runtime.linker import Definition, Linker, TracedCall, overlap_check
from compiler.runtime.originals import Training
from compiler.runtime.plan_cache import remember
from compiler.runtime.runner import Run


class DifferentiableCall:
    """One kind of call, as a pure function and what goes before and after it."""

    def __init__(self, traced: TracedCall, linker: Linker) -> None:
        self._traced, self._linker = traced, linker
        fusion, arguments = traced.definition.fusion, traced.call.arguments
        with Guards(traced.sizes).recording() as guards:
            guards.assume(traced.assumed)
            whole = with_custom_gradients(fusion, arguments)
            if known := guards.solved():  # so that sizes which must be equal are one formula
                whole = with_custom_gradients(fusion, arguments, known)
            self._purified = purified = purify(whole)
        self.conditions, self._whole = guards.conditions, whole
        self._is_random = len(whole.inputs) > len(arguments)
        training = Training(fusion, traced.call.tracked)
        original = traced.original and replace(traced.original, training=training)
        params = linker.params, linker.backward_params
        pure = PureFunction(purified.pure, traced.sizes, *params, original=original)
        self._function = PurifiedFunction(purified, pure)
        self._tracked = tuple(
            n for n, place in enumerate(purified.operands) if place in traced.call.tracked
        )

    def __call__(self, arguments: Sequence[Array], sizes: Sequence[object]) -> Array:
        self._check_leaves(arguments)
        if self._is_random:
            arguments = (*arguments, self._traced.call.library.draw_seed())
        return self._traced.definition.finish(self._function(arguments, sizes))

    def runner(self) -> Run:
        """The function that runs any call of this kind, on real tensors."""
        purified, pattern = self._purified, self._traced.pattern()
        plain = functools.cache(lambda: self._linker.runner(self._traced))
        sizes, places = pattern.reader(), [*map(pattern.symbols.index, self._traced.sizes)]
        overlaps = overlap_check(self._traced)

        def run(*arguments: Array) -> Array:
            if not self.gives_gradients and all(
                map(is_leaf, map(arguments.__getitem__, self._changed))
            ):
                self._check_leaves(arguments)
                return plain()(*arguments)
            if overlaps.is_needed:
                overlaps(arguments)  # which raises if eager code would see other values
            values = [*map(sizes(arguments).__getitem__, places)] if places else places
            return self._scheduled(arguments) if self._linker.whole else self(arguments, values)

        return run if self.gives_gradients or purified.updates else plain()

    @cached_property
    def gives_gradients(self) -> bool:
        """Whether any returned tensor needs more of autograd than PyTorch's own views do."""
        pure, first = self._purified.pure, len(self._whole.inputs)
        tracked = tracked_values(pure, [pure.inputs[n] for n in self._tracked])
        return any(
            any(view.is_custom_gradient for view in each.views)
            or (each.place >= first and pure.outputs[each.place - first] in tracked)
            for each in self._purified.outputs
        )

    def explain(self) -> Explanation:
        """The forward pass's plan, with that of the backward pass for all its results."""
        step, _ = self._function.pure.step(self._tracked, self._traced.sizes)
        forward = self._explained(step.forward, self._linker)
        if isinstance(step.passes.backward, str):
            return replace(forward, no_backward=step.passes.backward)
        function, _ = step.backward_for(step.passes.is_tracked[: len(self._purified.pure.outputs)])
        return replace(
            forward, backward=self._explained(function.pure, Linker(function.pure.params, None))
        )

    def _explained(self, function: PureFunction, linker: Linker) -> Explanation:
        sizes = self._traced.sizes
        given = [
            1 if isinstance(each, Scalar) else ArraySpec.of(each).at(sizes)
            for each in function.fusion.inputs
        ]
        traced = function.traced_call(replace(self._traced.call, arguments=tuple(given)), sizes)
        return explain(linker.fresh_plan(traced, ()))

    @cached_property
    def _sources(self) -> dict[int, set[int]]:
        """For each updated argument, the tracked ones that a gradient would reach from it."""
        pure, found = self._purified.pure, {place: set[int]() for place in self._purified.updates}
        if found:
            sources = {pure.inputs[n]: {self._purified.operands[n]} for n in self._tracked}
            for op in pure.operations():
                reached = [sources.get(each, ()) for each in op.inputs[op.is_custom_gradient :]]
                sources[op.output] = set[int]().union(*reached * op.output.dtype.is_inexact)
            found = {n: sources[pure.outputs[own]] for n, own in self._purified.updates.items()}
        return found

    @cached_property
    def _changed(self) -> list[int]:
        """The places of the updated arguments whose history in autograd the call may change."""
        return [n for n, own in self._sources.items() if own or n in self._traced.call.tracked]

    def _check_leaves(self, arguments: Sequence[Array]) -> None:
        """Writing to a parameter is an optimizer's step, after which it is a leaf as before."""
        for place, sources in self._sources.items():
            if sources - {place} and is_leaf(arguments[place]):
                raise InputError(
                    "a leaf that requires a gradient is updated in place from another tensor that "
                    "requires one: make the call under torch.no_grad()"
                )

    @cached_property
    def _by_schedule(self) -> tuple[Step, Run]:
        """A manual schedule's kernel saves nothing, so the backward pass starts from its inputs."""
        if self._purified.updates or self._is_random:
            raise NoGradientError(
                "a manual schedule with updates in place or random numbers has no gradient: call "
                "execute, or make the call under torch.no_grad()"
            )
        traced = replace(self._traced, definition=replace(self._traced.definition, finish=list))
        whole = Fusion([self._whole.inputs[place] for place in self._order], self._whole.outputs)
        tracked = tuple(map(self._order.index, self._traced.call.tracked))
        step, _ = PureFunction(whole, {}).step(tracked, {}, may_save=False)
        return step, self._linker.runner(traced)

    @cached_property
    def _order(self) -> list[int]:
        inputs = self._whole.inputs
        return sorted(range(len(inputs)), key=lambda place: rank_of(inputs[place]))

    def _scheduled(self, arguments: Sequence[Array]) -> Array:
        step, run = self._by_schedule
        record = step.runner(lambda *_: [each.detach() for each in run(*arguments)])
        return self._traced.definition.finish(list(record(*[arguments[n] for n in self._order])))


def call_under_a_tracer(
    define: Callable[[Call], Definition],
    linker: Linker,
    known: dict[Hashable, Any],
    *arguments: Array,
) -> Array:
    """Runs a call whose tensors may be fake, batched or recorded, by the op of operator.py."""
    tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
    if linker.whole or not tensors or torch._C._is_tracing():
        raise InputError(
            "this tracer would miss the fusion's kernels: torch.jit.trace cannot record a fusion, "
            "and no tracer can record one that has a manual schedule or takes no tensor"
        )
    library, symbols = PyTorch.on(tensors), Symbols()
    described = [symbols.spec(e) if isinstance(e, torch.Tensor) else _plain(e) for e in arguments]
    classes = tuple(
        torch.Tensor if isinstance(e, torch.Tensor) else type(hint(e)) for e in arguments
    )
    call = Call(library, tuple(described), classes=classes, tracked=tracked_places(arguments))
    signatures = tuple(e if isinstance(e, ArraySpec) else SIGNATURES[type(e)](e) for e in described)
    key = signatures, repr(call), library.autocast_dtype(), torch.is_grad_enabled()
    is_symbolic = symbols.values or any(
        isinstance(each, torch.SymInt | torch.SymFloat) for each in arguments
    )
    if is_symbolic or key not in known:
        with Guards(symbols.examples).recording() as guards:
            definition = define(call)
        described += (
            library.describe(e) if isinstance(e, torch.Tensor) else e for e in definition.numbers
        )
        for place in sizing_inputs(definition.fusion):
            is_int = place < len(arguments) and isinstance(arguments[place], torch.SymInt)
            described[place] = symbols.size(arguments[place], "k") if is_int else described[place]
        for place in definition.fixed:
            bool(arguments[place] == described[place])  # which makes it one of PyTorch's guards
        call = replace(call, arguments=tuple(described))
        traced = TracedCall(definition, call, symbols.examples, guards.conditions)
        made = DifferentiableCall(traced, linker), definition.numbers
        hold(made[0].conditions, symbols.values)
        if not is_symbolic:
            remember(known, key, made)
    else:
        made = known[key]
    lifted = (
        torch.ops.aten.lift_fresh_copy(e) if isinstance(e, torch.Tensor) else e for e in made[1]
    )
    return made[0]((*arguments, *lifted), [*symbols.values.values()])


def _plain(argument: Any) -> object:
    """A number's example, or a static argument with each symbolic number in it fixed."""
    if isinstance(argument, list | tuple) and not hasattr(argument, "_fields"):
        items = [
            int(e)
            if isinstance(e, torch.SymInt)
            else float(e)
            if isinstance(e, torch.SymFloat)
            else _plain(e)
            for e in argument
        ]
        return items if isinstance(argument, list) else tuple(items)
    return bool(argument) if isinstance(argument, torch.SymBool) else hint(argument)
