"""Gives a traced fusion the sizes and strides of one kind of call, by replaying it."""

from __future__ import annotations

import functools
import operator
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from compiler.ir.array_spec import ArraySpec
from compiler.ir.domain import IterDomain
from compiler.ir.dtypes import DataType, Number
from compiler.ir.evaluate import evaluate_values
from compiler.ir.graph import Allocation, Fusion, Operation, Scalar, Tensor, Value, operations_for
from compiler.ir.operations import constant
from compiler.ir.replay import replay, same_layout
from compiler.ir.sizes import as_argument, larger, plain, smaller
from compiler.ir.symbols import Formula, Sizes, value_at

# The arithmetic on int64 that a formula can follow. Any other fixes the values of its operands.
_EXACT: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "minimum": smaller,
    "maximum": larger,
}
# The same, for operands that are not negative, where all roundings agree.
_DIVISIONS: dict[str, Callable[..., int]] = {
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "div": operator.floordiv,
    "mod": operator.mod,
}


def concretize(
    fusion: Fusion,
    arguments: Sequence[object],
    keep_schedule: bool = False,
    sizes: Sizes | None = None,
    keeps_gradients: bool = False,
) -> Fusion:
    """A copy of a fusion with the sizes and strides of `arguments`, which may be formulas.

    `arguments` has an `ArraySpec` of the right rank for each tensor input. `sizes` has a number or
    a formula to put in place of some symbols.
    """
    inputs: dict[Value, Value] = {}
    numbers: dict[Value, Number] = {}
    at = functools.partial(value_at, sizes=sizes or {})
    for value, argument in zip(fusion.inputs, arguments, strict=True):
        if isinstance(value, Tensor):
            assert isinstance(argument, ArraySpec)
            inputs[value] = _concrete_input(value, argument.at(sizes or {}))
        else:
            inputs[value] = Scalar(value.dtype)
            if isinstance(argument, Number | Formula):
                numbers[inputs[value]] = at(argument) if isinstance(argument, Formula) else argument
    concrete = replay(
        inputs, fusion.outputs, _Amounts(numbers, at).measure, keep_schedule, keeps_gradients
    )
    _seed(concrete)
    return concrete


def with_sizes(traced: Fusion, sizes: Sizes) -> Fusion:
    """A copy of a fusion that is not concretized, as if it had been traced for these sizes."""
    copy = pickle.loads(pickle.dumps(traced))  # unlike `deepcopy`, this does not recurse
    for axis in (axis for tensor in copy.tensors() for axis in tensor.logical if axis.size):
        axis.size = plain(value_at(axis.known_size, sizes))
    for op in copy.operations():
        op.amounts = tuple(
            n if isinstance(n, Scalar) else plain(value_at(n, sizes)) for n in op.amounts
        )
    fusion: Fusion = copy
    return fusion


def at_sizes(fusion: Fusion, sizes: Sizes) -> Fusion:
    """A copy of a concretized fusion, such as a segment, for these values of its symbols."""
    specs = [ArraySpec.of(v) if isinstance(v, Tensor) else None for v in fusion.inputs]
    copy = concretize(fusion, specs, sizes=sizes)
    for old, new in zip(fusion.outputs, copy.outputs, strict=True):
        layout, strides = same_layout(old, new), old.layout.strides
        strides = tuple(value_at(each, sizes) for each in strides)
        new.allocation = replace(layout, strides=strides, offset=value_at(layout.offset, sizes))
        new.is_view = old.is_view
    return copy


def sizing_inputs(fusion: Fusion) -> list[int]:
    """The places of the scalar inputs on whose values some size, width or bound depends."""
    amounts = [a for op in fusion.operations() for a in op.amounts if isinstance(a, Scalar)]
    arithmetic = operations_for(amounts, lambda value: isinstance(value, Tensor))
    involved = {*amounts, *(value for op in arithmetic for value in op.inputs)}
    return [
        place
        for place, value in enumerate(fusion.inputs)
        if isinstance(value, Scalar) and value in involved
    ]


class _Amounts:
    """Computes sizes, widths and bounds from the values of the scalar inputs."""

    def __init__(self, numbers: Mapping[Value, Number], at: Callable[[int], int]) -> None:
        self._numbers, self._at = numbers, at
        self._known: dict[Value, Any] = {}

    def measure(self, amount: int | Value) -> int:
        """An amount's value: 0, 1, `Dynamic` or a formula."""
        if not isinstance(amount, Scalar | Tensor):
            return as_argument(self._at(amount))
        for op in operations_for([amount], self._known.__contains__):
            self._known[op.output] = self._result(op, list(map(self._value, op.inputs)))
        return as_argument(self._value(amount))

    def _value(self, scalar: Value) -> Any:
        if scalar not in self._known:
            given = self._numbers.get(scalar)
            is_formula = isinstance(given, Formula) and scalar.dtype is DataType.Int
            self._known[scalar] = given if is_formula else _evaluated(scalar, {scalar: given})
        return self._known[scalar]

    def _result(self, op: Operation, operands: Sequence[Any]) -> Any:
        if op.name == "size":
            return op.numbers[0]
        if all(each.dtype is DataType.Int for each in (*op.inputs, op.output)):
            if op.name in _EXACT:
                return _EXACT[op.name](*operands)
            if op.name in _DIVISIONS and operands[0] >= 0 and operands[1] > 0:
                return _DIVISIONS[op.name](*operands)
        return _evaluated(op.output, dict(zip(op.inputs, operands, strict=True)))


def _evaluated(scalar: Value, given: Mapping[Value, object]) -> Any:
    numbers = {value: int(n) if isinstance(n, Formula) else n for value, n in given.items()}
    return evaluate_values([scalar], numbers)[0].item()


def _seed(fusion: Fusion) -> None:
    """Gives each unseeded random op the fusion's seed, and a stream of its own.

    The array library draws that seed on the device at each call. So the user's own seed reproduces
    the results, and each replay of a CUDA graph gets fresh ones.
    """
    unseeded = [op for op in fusion.operations() if op.name == "philox" and not op.inputs]
    if unseeded:
        fusion.seed = Tensor(DataType.Int, (), allocation=Allocation((), (), alignment=8))
    for stream, operation in enumerate(unseeded):
        assert fusion.seed is not None
        operation.inputs = (fusion.seed, constant(stream))


def _concrete_input(tensor: Tensor, spec: ArraySpec) -> Tensor:
    axes = tuple(
        IterDomain(as_argument(size), declared.kind, is_expanded=declared.is_expanded)
        for declared, size in zip(tensor.axes, spec.shape, strict=True)
    )
    strides = [
        0 if size == 1 else as_argument(stride)
        for size, stride in zip(spec.shape, spec.strides, strict=True)
    ]
    return Tensor(tensor.dtype, axes, allocation=Allocation.strided(axes, strides, spec.alignment))
