"""What a graph means: a plain NumPy interpreter, which shares nothing with code generation."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from compiler.ir import reference
from compiler.ir.delegated import SCANS
from compiler.ir.dtypes import Number
from compiler.ir.graph import Fusion, Operation, Scalar, Tensor, Value, as_tensor, operations_for
from compiler.ir.matmuls import MATMULS, operand_orders
from compiler.ir.movement import LOOKUPS, out_of_range
from compiler.ir.pointwise import POINTWISE
from compiler.ir.reductions import REDUCTIONS
from compiler.ir.reference import Values

T = TypeVar("T")

_SLICE, _THREADS = 2**19, 8


def evaluate(fusion: Fusion, arguments: Sequence[object]) -> list[Values]:
    """The outputs of a specialized fusion. If it has a seed, that is the last argument."""
    return evaluate_values(fusion.outputs, inputs_of(fusion, arguments))


def inputs_of(fusion: Fusion, arguments: Sequence[object]) -> dict[Value, object]:
    inputs = [*fusion.inputs, fusion.seed] if fusion.seed else fusion.inputs
    return dict(zip(inputs, arguments, strict=True))


def evaluate_scalar(scalar: Value) -> Number:
    """The value of arithmetic on constants."""
    number: Number = evaluate_values([scalar], {})[0].item()
    return number


def evaluate_values(results: Sequence[Value], given: Mapping[Value, object]) -> list[Values]:
    return interpret(results, given, lambda value: values_of(value, given), compute_rounded)


def values_of(value: Value, given: Mapping[Value, object]) -> Values:
    """Of a constant or an input."""
    constant = value.constant if isinstance(value, Scalar) else None
    return reference.cast(np.asarray(given[value] if constant is None else constant), value.dtype)


def interpret(
    results: Sequence[Value],
    given: Container[Value],
    start: Callable[[Value], T],
    step: Callable[[Operation, list[T]], T],
) -> list[T]:
    """Takes a `step` for each op, from what `start` makes of constants and given values."""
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
            known[operation.output] = step(operation, [use(value) for value in operation.inputs])
        return [use(value) for value in results]


def compute_exactly(operation: Operation, operands: list[Values]) -> Values:
    """An op's result, before it is rounded to its dtype."""
    return np.asarray(_compute(operation, operands))


def compute_rounded(operation: Operation, operands: list[Values]) -> Values:
    """An op's result. NumPy uses one core, so threads share out a large elementwise op."""

    def compute(operands: list[Values]) -> Values:
        with np.errstate(all="ignore"):
            return reference.cast(compute_exactly(operation, operands), operation.output.dtype)

    is_elementwise = operation.name in POINTWISE or operation.name == "cast"
    if not is_elementwise or max(each.size for each in operands) < 4 * _SLICE:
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


def _compute(operation: Operation, operands: list[Values]) -> ArrayLike:
    name, dtype = operation.name, operation.output.dtype
    if name in POINTWISE:
        return POINTWISE[name].numpy(*operands)
    if name in (*REDUCTIONS, *MATMULS, *SCANS) and dtype.is_inexact:
        operands = [each.astype(np.complex128 if dtype.is_complex else float) for each in operands]
    if name in SCANS:
        combine = POINTWISE[SCANS[name]].numpy
        assert isinstance(combine, np.ufunc)
        return combine.accumulate(operands[0], operation.dims[0], operands[0].dtype)
    if name in REDUCTIONS:
        row = REDUCTIONS[name]
        return row.numpy(operands[0], operation.dims, initial=row.identity(dtype))
    if name in MATMULS:
        a, b, *biases = operands
        order_a, order_b = operand_orders(name, a.ndim, b.ndim)
        return np.asarray(sum(biases, a.transpose(order_a) @ b.transpose(order_b)))
    match name:
        case "size":
            return int(operation.numbers[0])
        case "cast" | "contiguous" | "stride_order" | "update":
            return operands[0]
    assert isinstance(operation.output, Tensor)
    if name in LOOKUPS:
        return _look_up(operation, *operands)
    numbers = list(map(int, operation.numbers))
    return _move(name, operands, operation.dims, numbers, operation.output.shape)


def is_in_range(lookup: Operation, index: Values) -> bool:
    size = lookup.tensor_inputs[0].shape[lookup.dims[0]]
    lowest = -size if lookup.counts_from_end else 0
    return not as_tensor(lookup.output).size or bool(lowest <= index.min() <= index.max() < size)


def _look_up(operation: Operation, x: Values, index: Values) -> Values:
    if not is_in_range(operation, index):
        raise out_of_range([operation])
    (dim,) = operation.dims
    if operation.name == "gather":
        x = x[tuple(slice(None if axis == dim else n) for axis, n in enumerate(index.shape))]
    return np.take_along_axis(x, index, dim)


def _move(
    name: str,
    operands: list[Values],
    dims: tuple[int, ...],
    numbers: list[int],
    shape: tuple[int, ...],
) -> ArrayLike:
    match name, operands:
        case "permute", [x]:
            return x.transpose(dims)
        case "broadcast" | "squeeze" | "reshape", [x]:
            return x.reshape(shape)
        case "expand" | "full", [x]:
            return np.broadcast_to(x, shape)
        case "slice", [x]:
            return x[tuple(slice(*numbers[n : n + 3]) for n in range(0, len(numbers), 3))]
        case "select", [x]:
            return np.asarray(x.take(numbers[0], dims[0]))
        case "pad", [x, fill]:
            return reference.pad(x, list(zip(numbers[::2], numbers[1::2], strict=True)), fill)
        case "cat", _:
            return np.concatenate(operands, dims[0])
        case "argsort", [x]:
            order = reference.argsort(x, dims[0], numbers[0] > 0)
            return order.take(range(shape[dims[0]]), dims[0])
        case "scatter_max", [index, values]:
            return reference.scatter_max(index, values, dims[0], shape)
        case "iota", []:
            return np.arange(math.prod(shape)).reshape(shape)
        case "philox", [seed, offset]:
            return reference.uniform(int(seed), int(offset), math.prod(shape)).reshape(shape)
    raise AssertionError(f"the op {name} has no definition")
