"""Gives a symbolic fusion the sizes and strides of one call, by replaying it."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence

from compiler.ir.array_spec import ArraySpec
from compiler.ir.domain import IterDomain
from compiler.ir.dtypes import DataType, Number
from compiler.ir.evaluate import evaluate_values
from compiler.ir.graph import Allocation, Fusion, Scalar, Tensor, Value, operations_for
from compiler.ir.operations import constant
from compiler.ir.replay import replay
from compiler.ir.sizes import Dynamic, Opaque

_EXACT: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
}


def concretize(fusion: Fusion, arguments: Sequence[object], keep_schedule: bool = False) -> Fusion:
    """A copy of a fusion with the sizes and strides of `arguments`.

    `arguments` has an `ArraySpec` of the right rank for each tensor input.
    """
    inputs: dict[Value, Value] = {}
    numbers: dict[Value, Number] = {}
    for value, argument in zip(fusion.inputs, arguments, strict=True):
        if isinstance(value, Tensor):
            assert isinstance(argument, ArraySpec)
            inputs[value] = _concrete_input(value, argument)
        else:
            inputs[value] = Scalar(value.dtype)
            if isinstance(argument, Number):
                numbers[inputs[value]] = argument
    concrete = replay(inputs, fusion.outputs, _Amounts(numbers).measure, keep_schedule)
    _seed(concrete)
    return concrete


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
    """Computes sizes, widths and bounds. Those that a scalar input decides come out `Opaque`."""

    def __init__(self, numbers: Mapping[Value, Number]) -> None:
        self._numbers = numbers
        self._known: dict[Value, Number] = {}
        self._from_inputs: set[Value] = set(numbers)
        self._unknowns = itertools.count()

    def measure(self, amount: int | Value) -> int:
        """An amount's value: `Opaque` if a scalar input decides it, or else 0, 1 or `Dynamic`."""
        if isinstance(amount, int):
            return amount if amount in (0, 1) else Dynamic(amount)
        for op in operations_for([amount], self._known.__contains__):
            operands = list(map(self._value, op.inputs))
            if self._from_inputs.intersection(op.inputs):
                self._from_inputs.add(op.output)
            if op.name == "size":
                self._known[op.output] = op.numbers[0]
            elif op.name in _EXACT and op.output.dtype is DataType.Int:
                self._known[op.output] = _EXACT[op.name](*operands)
            else:
                self._evaluate(op.output, dict(zip(op.inputs, operands, strict=True)))
        size = self._value(amount)
        assert isinstance(size, int), "the frontends cast an amount to int64"
        return size if isinstance(size, Opaque) else self.measure(int(size))

    def _value(self, scalar: Value) -> Number:
        if scalar not in self._known:
            self._evaluate(scalar, self._numbers)
        return self._known[scalar]

    def _evaluate(self, scalar: Value, given: Mapping[Value, Number]) -> None:
        number = evaluate_values([scalar], given)[0].item()
        if scalar.dtype is DataType.Int and scalar in self._from_inputs:
            number = Opaque.numbered(next(self._unknowns), number)
        self._known[scalar] = number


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
        IterDomain(
            size if size < 2 else Dynamic(size), declared.kind, is_expanded=declared.is_expanded
        )
        for declared, size in zip(tensor.axes, spec.shape, strict=True)
    )
    strides = [
        0 if size == 1 else stride if stride in (0, 1) else Dynamic(stride)
        for size, stride in zip(spec.shape, spec.strides, strict=True)
    ]
    return Tensor(tensor.dtype, axes, allocation=Allocation.strided(axes, strides, spec.alignment))
