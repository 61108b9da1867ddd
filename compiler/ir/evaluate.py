"""What a graph means: a plain NumPy interpreter, which shares nothing with code generation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from compiler.ir import reference
from compiler.ir.dtypes import Number
from compiler.ir.graph import Fusion, Operation, Scalar, Tensor, Value, operations_for
from compiler.ir.pointwise import POINTWISE
from compiler.ir.reference import Values


def evaluate(fusion: Fusion, arguments: Sequence[ArrayLike]) -> list[Values]:
    return evaluate_values(fusion.outputs, dict(zip(fusion.inputs, arguments, strict=True)))


def evaluate_scalar(scalar: Value) -> Number:
    """The value of arithmetic on constants."""
    number: Number = evaluate_values([scalar], {})[0].item()
    return number


def evaluate_values(results: Sequence[Value], given: Mapping[Value, ArrayLike]) -> list[Values]:
    operations = operations_for(results)
    uses = Counter([*results, *(value for op in operations for value in op.inputs)])
    known: dict[Value, Values] = {}

    def use(value: Value) -> Values:
        if isinstance(value, Scalar) and value.constant is not None:
            return reference.cast(np.asarray(value.constant), value.dtype)
        if value not in known:
            known[value] = reference.cast(np.asarray(given[value]), value.dtype)
        uses[value] -= 1
        return known[value] if uses[value] else known.pop(value)

    with np.errstate(all="ignore"):
        for operation in operations:
            result = np.asarray(_compute(operation, [use(value) for value in operation.inputs]))
            known[operation.output] = reference.cast(result, operation.output.dtype)
        return [use(value) for value in results]


def _compute(operation: Operation, operands: list[Values]) -> ArrayLike:
    output = operation.output
    if operation.name in ("sum", "matmul", "linear") and output.dtype.is_floating:
        operands = [operand.astype(np.float64) for operand in operands]
    match operation.name:
        case "cast":
            return operands[0]
        case "permute":
            return operands[0].transpose(operation.dims)
        case "broadcast":
            return np.expand_dims(operands[0], operation.dims)
        case "sum":
            assert isinstance(output, Tensor)
            total = np.asarray(operands[0].sum(operation.dims))
            # After an rfactor, the partial sums have extra axes. One part can hold the whole.
            return total.reshape(total.shape + (1,) * (output.rank - total.ndim))
        case "matmul":
            return operands[0] @ operands[1]
        case "linear":
            return np.asarray(operands[0] @ operands[1].T + sum(operands[2:]))
    return POINTWISE[operation.name].numpy(*operands)
