"""Runs a pure fusion on PyTorch's tensors, and derives its two passes and its batched forms."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch

from compiler.errors import InputError
from compiler.heuristics.scheduling import SegmentParams
from compiler.ir import text
from compiler.ir.array_spec import ArraySpec
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Fusion, Operation, Scalar, Tensor
from compiler.ir.guards import Guards
from compiler.ir.ops.views import TO_THE_END
from compiler.ir.symbols import Formula, Sizes, Symbol, value_at
from compiler.lazy import cached_property
from compiler.passes.autodiff import Passes, differentiate
from compiler.passes.batching import batched
from compiler.passes.concretize import concretize
from compiler.passes.pure import Purified, purify, rank_of
from compiler.runtime.arguments import Call, describe_call, signature_of
from compiler.runtime.arrays import Array
from compiler.runtime.arrays.pytorch import is_traced, tracked_places
from compiler.runtime.autograd.node import FusedFunction
from compiler.runtime.autograd.sizes import evaluated, hint, hold
from compiler.runtime.generalizing import strides_like
from compiler.runtime.guards import call_guard
from compiler.runtime.linker import Definition, Linker, TracedCall
from compiler.runtime.originals import Original
from compiler.runtime.plan_cache import Linked, PlanCache, with_hooks

T = TypeVar("T")

FORMAT = 1
_NO_SECOND_DERIVATIVE = (
    "a fused function or a FusionDefinition has no second derivative: write its backward pass as a "
    "fused function too, or leave this part of the program to PyTorch"
)


@dataclass(frozen=True, eq=False)
class PureFunction:
    """A pure fusion as a function of its tensors, its scalars and then its symbols' values.

    It takes tensors of any strides. Under a tracer it calls the op of operator.py.
    """

    fusion: Fusion
    examples: Sizes  # of all its symbols, in the order in which a call gives them
    params: SegmentParams = field(default_factory=dict)
    backward_params: SegmentParams = field(default_factory=dict)
    is_gradient: bool = False
    original: Original | None = None

    def __call__(self, *arguments: object) -> Sequence[Array]:
        guard, run = self._plans.latest
        results: Sequence[Array] = (run if guard(arguments) else self._plans.find(arguments))(
            *arguments
        )
        return results

    @cached_property
    def tensor_count(self) -> int:
        return sum(isinstance(each, Tensor) for each in self.fusion.inputs)

    def values_in(self, arguments: Sequence[object]) -> dict[str, Any]:
        """The value that a call gives each symbol, which are the last of its arguments."""
        return dict(
            zip(self.examples, arguments[len(arguments) - len(self.examples) :], strict=True)
        )

    @cached_property
    def text(self) -> str:
        params = [[*each.items()] for each in (self.params, self.backward_params)]
        own = {"sizes": self.examples, "params": params, "is_gradient": self.is_gradient}
        data = {"fusetune_format": FORMAT} | own | text.as_data(self.fusion)
        return json.dumps(data, separators=(",", ":"))

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def parse(written: str) -> PureFunction:
        data = json.loads(written)
        if (version := data["fusetune_format"]) > FORMAT:
            raise InputError(f"this graph has a fusion in format {version}: upgrade fusetune")
        sizes = {text.checked_symbol(name): value for name, value in data["sizes"].items()}
        with Guards(sizes).recording():
            fusion = concretize(*text.from_data(data), keeps_gradients=True)
        params, backward_params = map(dict, data["params"])
        return PureFunction(fusion, sizes, params, backward_params, data["is_gradient"])

    def step(
        self, tracked: tuple[int, ...], values: Mapping[str, Any], may_save: bool = True
    ) -> tuple[Step, tuple[int, ...]]:
        """The passes for the gradients of the `tracked` inputs, and the guards that they need."""

        def make() -> Step:
            passes = differentiate(self.fusion, tracked, may_save)
            if self.is_gradient:
                count = len(self.fusion.outputs)
                passes = Passes(self.fusion, passes.is_tracked[:count], (), _NO_SECOND_DERIVATIVE)
            return Step(self, passes, {name: hint(each) for name, each in values.items()})

        return self._derived((tracked, may_save), values, make)

    def mapped(
        self, are_mapped: tuple[bool, ...], size: Any, values: Mapping[str, Any]
    ) -> tuple[PureFunction, list[bool], dict[str, Any]]:
        """The function for a batch, which of its results have one, and its symbols' values."""
        name = f"s{len(values) + 1000}"
        size, values = (
            (Formula.of(Symbol(name)), {**values, name: size})
            if size > 1
            else (int(size), {**values})
        )

        def make() -> tuple[PureFunction, list[bool]]:
            fusion, gives_batches = batched(self.fusion, are_mapped, size)
            examples = {name: hint(each) for name, each in values.items()}
            return PureFunction(fusion, examples, is_gradient=self.is_gradient), gives_batches

        return *self._derived((are_mapped, size), values, make)[0], values

    def traced_call(self, call: Call, values: Sizes) -> TracedCall:
        """A call of the fusion, with formulas for its sizes, and for its strides where they fit."""
        general: list[object] = []
        for place, (own, given) in enumerate(zip(self.fusion.inputs, call.arguments, strict=False)):
            general.append(
                _general(place, own, given, values) if isinstance(own, Tensor) else given
            )
        general += (Formula.of(Symbol(name)) for name in values)
        inputs = [*self.fusion.inputs, *(Scalar(DataType.Int) for _ in values)]
        definition = Definition(Fusion(inputs, self.fusion.outputs), list, original=self.original)
        return TracedCall(definition, replace(call, arguments=tuple(general)), values)

    @cached_property
    def _plans(self) -> PlanCache:
        return PlanCache(signature_of, self._link)

    @cached_property
    def _known(self) -> dict[Hashable, list[tuple[Any, tuple[int, ...]]]]:
        return {}

    def _derived(
        self, key: Hashable, values: Mapping[str, Any], make: Callable[[], T]
    ) -> tuple[T, tuple[int, ...]]:
        """What `make` gives for these sizes, with its guards. It is made once for all that fit."""
        examples, known = (
            {n: hint(each) for n, each in values.items()},
            self._known.setdefault(key, []),
        )
        if (found := next((each for each in known if hold(each[1], examples)), None)) is None:
            with Guards(examples).recording() as guards:
                known.append(found := (make(), guards.conditions))
        hold(found[1], values)
        return found

    def _link(self, arguments: Sequence[Array]) -> Linked:
        if is_traced(arguments):
            return Linked(self.by_operator, is_kept=False)
        if any(map(_is_pending, arguments[: self.tensor_count])):  # as a gradient may be
            tensors, others = arguments[: self.tensor_count], arguments[self.tensor_count :]
            resolved = [each.clone() if _is_pending(each) else each for each in tensors]
            return Linked(lambda *_: self(*resolved, *others), is_kept=False)
        traced = self.traced_call(describe_call(arguments), self.values_in(arguments))
        traced.call.library.mode_reader()(arguments)
        if tracked := tracked_places(arguments):
            step, conditions = self.step(tracked, traced.sizes)
            traced, run = replace(traced, assumed=conditions), step.runner(step.forward)
        else:
            run = with_hooks(_without_views(Linker(self.params, None).runner(traced), self.fusion))
        pattern = traced.pattern()
        fits = pattern.test(list(pattern.arrays)) if pattern.is_general else None
        return Linked(run, call_guard(arguments, pattern), pattern.library.mode_reader(), fits)

    def by_operator(self, *arguments: Any) -> Sequence[Array]:
        ops, tensors = torch.ops.fusetune.fusion, self.tensor_count
        first_int = sum(rank_of(each) < 2 for each in self.fusion.inputs)
        floats = [each + 0.0 for each in arguments[tensors:first_int]]
        ints = [
            each if isinstance(each, torch.SymInt) else int(each) for each in arguments[first_int:]
        ]
        is_pointwise = len(self.fusion.outputs) == 1 and all(
            map(_is_pointwise, self.fusion.operations())
        )
        op = ops.with_params if self.params else ops.pointwise if is_pointwise else ops.default
        results: Sequence[Array] = op(self.text, [*arguments[:tensors]], ints, floats or None)
        return results


class Step:
    """The two passes of a pure function, for the gradients of some of its inputs."""

    def __init__(self, function: PureFunction, passes: Passes, examples: Sizes) -> None:
        self.passes, self._function, self._examples = passes, function, examples
        self.forward = replace(function, fusion=passes.forward, examples=examples)
        self.input_count, self.tensor_count = len(function.fusion.inputs), function.tensor_count
        self.constants = [place for place, is_so in enumerate(passes.is_tracked) if not is_so]
        self._count = len(function.fusion.outputs)
        self._backward: dict[tuple[bool, ...], tuple[PurifiedFunction, tuple[int, ...]]] = {}

    def runner(self, forward: Callable[..., Sequence[Array]]) -> Callable[..., Sequence[Array]]:
        """The function that runs the forward pass in this way, and records it for autograd."""
        apply, count = FusedFunction.apply, self._count
        return lambda *arguments: apply(self, forward, *arguments)[:count]

    def backward_for(self, are_given: tuple[bool, ...]) -> tuple[PurifiedFunction, tuple[int, ...]]:
        """The backward pass for the gradients of some results, and the inputs that it serves."""
        if are_given not in self._backward:
            with Guards(self._examples).recording():
                fusion, gives = self.passes.backward_for(are_given)
                purified = purify(fusion)
            params = self._function.backward_params
            original = self._function.original
            is_whole = are_given == self.passes.is_tracked[: self._count]
            original = original.backward() if original and is_whole else None
            pure = PureFunction(purified.pure, self._examples, params, {}, True, original)
            self._backward[are_given] = PurifiedFunction(purified, pure), gives
        return self._backward[are_given]

    def backward(
        self, saved: Sequence[Array], gradients: Sequence[Array], numbers: Sequence[object]
    ) -> list[Array]:
        """The gradient of each of the forward pass's arguments, or None."""
        found: list[Array] = [None] * (self.tensor_count + len(numbers))
        if given := [each for each in gradients[: self._count] if each is not None]:
            function, gives = self.backward_for(
                tuple([g is not None for g in gradients[: self._count]])
            )
            scalars = self.input_count - self.tensor_count
            results = function([*saved, *given, *numbers[:scalars]], numbers[scalars:])
            for place, each in zip(gives, results, strict=True):
                found[place] = each
        return found


@dataclass(frozen=True)
class PurifiedFunction:
    """A fusion as its pure function, with PyTorch's own copies and views after it."""

    purified: Purified
    pure: PureFunction

    def __call__(self, arguments: Sequence[Array], sizes: Sequence[object]) -> list[Array]:
        purified = self.purified
        operands = [arguments[place] for place in purified.operands]
        if purified.updates and tracked_places(operands):  # the backward pass may read old values
            pairs = zip(operands, purified.operands, strict=True)
            operands = [each.clone() if n in purified.updates else each for each, n in pairs]
        results = self.pure(*operands, *sizes) if purified.pure.outputs else ()
        for place, number in purified.updates.items():
            with torch.set_grad_enabled(torch.is_grad_enabled() and not is_leaf(arguments[place])):
                arguments[place].copy_(results[number])
        known, outputs = (*arguments, *results), []
        for output in purified.outputs:
            outputs.append(known[output.place])
            for view in output.views:
                outputs[-1] = _viewed(
                    outputs[-1], view, dict(zip(self.pure.examples, sizes, strict=True))
                )
        return outputs


def is_leaf(tensor: Array) -> bool:
    """Whether a tensor is an autograd leaf that requires a gradient, or a view of one."""
    base = tensor if tensor._base is None else tensor._base
    return bool(base.requires_grad and base.is_leaf)


def _viewed(x: Array, op: Operation, values: Mapping[str, Any]) -> Array:
    assert isinstance(op.output, Tensor)
    shape, numbers = ([evaluated(n, values) for n in own] for own in (op.output.shape, op.numbers))
    match op.name:
        case "permute":
            return x.permute(op.dims)
        case "expand":
            return x.expand(shape)
        case "select":
            return x.select(op.dims[0], numbers[0])
        case "slice":
            ends = (
                None if own == TO_THE_END else n
                for own, n in zip(op.numbers[1::3], numbers[1::3], strict=True)
            )
            return x[tuple(map(slice, numbers[::3], ends, numbers[2::3]))]
        case "detach":
            return x.detach()
    return x.reshape(shape)


def _general(place: int, own: Tensor, given: object, values: Sizes) -> ArraySpec:
    expected = ArraySpec.of(own).at(values)
    if not isinstance(given, ArraySpec) or (given.dtype, given.shape) != (
        own.dtype,
        expected.shape,
    ):
        raise InputError(
            f"a fusion was traced for {own.dtype.value} {list(expected.shape)} as its tensor "
            f"{place}, and now got another dtype or size"
        )

    def otherwise(axis: int) -> int:
        is_expected = value_at(own.strides[axis], values) == given.strides[axis]
        return own.strides[axis] if is_expected else given.strides[axis]

    return replace(
        given, shape=own.shape, strides=strides_like(given.strides, own.shape, values, otherwise)
    )


def _is_pending(tensor: Array) -> bool:
    """Whether a tensor's memory does not hold its values as they are."""
    return bool(tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor())


def _is_pointwise(op: Operation) -> bool:
    return op.is_elementwise or op.is_custom_gradient or op.name in ("broadcast", "expand", "size")


def _without_views(run: Callable[..., list[Array]], fusion: Fusion) -> Callable[..., list[Array]]:
    """Makes each result that is a view pass for a base, or autograd would refuse writes to it."""
    if not any(op.may_view for op in fusion.operations()):
        return run
    return lambda *arguments: [e if e._base is None else e.detach() for e in run(*arguments)]
