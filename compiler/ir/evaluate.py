"""A plain NumPy interpreter, which defines what a graph means independently of code generation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from compiler.ir import reference
from compiler.ir.dtypes import Number
from compiler.ir.graph import Fusion, Operation, Scalar, Value, operations_for
from compiler.ir.reference import Values

T = TypeVar("T")

_SLICE, _THREADS = 2**19, 8


def evaluate(fusion: Fusion, arguments: Sequence[object]) -> list[Values]:
    """The outputs of a concretized fusion. If it has a seed, that is the last argument."""
    return evaluate_values(fusion.outputs, inputs_of(fusion, arguments))


def inputs_of(fusion: Fusion, arguments: Sequence[object]) -> dict[Value, object]:
    """Maps each of a fusion's inputs, and its seed if it has one, to its argument."""
    inputs = [*fusion.inputs, fusion.seed] if fusion.seed else fusion.inputs
    return dict(zip(inputs, arguments, strict=True))


def evaluate_scalar(scalar: Value) -> Number:
    """The value of arithmetic on constants."""
    number: Number = evaluate_values([scalar], {})[0].item()
    return number


def evaluate_values(results: Sequence[Value], given: Mapping[Value, object]) -> list[Values]:
    """The arrays for `results`, computed from constants and the `given` values."""
    return interpret(results, given, lambda value: values_of(value, given), compute_results)


def values_of(value: Value, given: Mapping[Value, object]) -> Values:
    """The array for a constant or a given value, cast to that value's dtype."""
    constant = value.constant if isinstance(value, Scalar) else None
    return reference.cast(np.asarray(given[value] if constant is None else constant), value.dtype)


def interpret(
    results: Sequence[Value],
    given: Container[Value],
    start: Callable[[Value], T],
    step: Callable[[Operation, list[T]], Sequence[T]],
) -> list[T]:
    """Interprets the graph that computes `results`, over values of any type `T`.

    `start` gives the `T` for a constant or a `given` value, and `step` gives those for an op's
    results. Each is dropped after its last use.
    """
    operations = operations_for(results, given.__contains__)
    uses = Counter([*results, *(value for op in operations for value in op.inputs)])
    known: dict[Value, T] = {}

    def use(value: Value) -> T:
        if value not in known:
            known[value] = start(value)
        uses[value] -= 1
        return known[value] if uses[value] else known.pop(value)

    with np.errstate(all="ignore"):
        for operation in operations:
            found = step(operation, [use(value) for value in operation.inputs])
            known.update(zip(operation.outputs, found, strict=True))
        return [use(value) for value in results]


def compute_exactly(operation: Operation, operands: list[Values]) -> Values:
    """An op's result, before it is rounded to its dtype."""
    return np.asarray(_reference(operation, operands))


def _reference(operation: Operation, operands: list[Values]) -> Any:
    assert operation.kind.reference is not None, f"{operation.name} has no meaning of its own"
    return operation.kind.reference(operation, *operands)


def compute_results(operation: Operation, operands: list[Values]) -> list[Values]:
    """Each of an op's results, rounded to its dtype."""
    if len(operation.outputs) == 1:
        return [_compute_rounded(operation, operands)]
    results = zip(_reference(operation, operands), operation.outputs, strict=True)
    return [reference.cast(np.asarray(values), output.dtype) for values, output in results]


def _compute_rounded(operation: Operation, operands: list[Values]) -> Values:
    """An op's result. NumPy uses one core, so threads share out a large elementwise op."""

    def compute(operands: list[Values]) -> Values:
        with np.errstate(all="ignore"):
            return reference.cast(compute_exactly(operation, operands), operation.output.dtype)

    if not operation.is_elementwise or max(each.size for each in operands) < 4 * _SLICE:
        return compute(operands)
    shape = np.broadcast_shapes(*(each.shape for each in operands))
    result, axis = np.empty(shape, operation.output.dtype.numpy), shape.index(max(shape))
    step = max(shape[axis] * _SLICE // max(result.size, 1), 1)

    def fill(start: int) -> None:
        part = (*[slice(None)] * axis, slice(start, start + step))
        result[part] = compute([np.broadcast_to(a, shape)[part] if a.ndim else a for a in operands])

    with ThreadPoolExecutor(_THREADS) as threads:
        list(threads.map(fill, range(0, shape[axis], step)))
    return result
