"""Finds the stored tensor behind an operand of attention's matmuls, so that it is read in place.

A program may copy its keys to repeat them for grouped heads, or only to suit a batched matmul. The
kernel takes any movement as index arithmetic, so those copies are left out.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from compiler.ir.building import moved, reshaped
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Operation, Scalar, Tensor, as_tensor
from compiler.ir.operations import cast_tensor
from compiler.ir.ops.matmuls import operand_orders
from compiler.ir.sizes import typical
from compiler.passes.attention.arithmetic import scalar_factor
from compiler.passes.attention.frames import MismatchError

_COPIES = ("set", "contiguous", "stride_order")
_MOVES = ("reshape", "broadcast", "squeeze", "permute", "expand")


@dataclass(frozen=True)
class Matrices:
    """An operand with the axes (batch, lines, width): a stored tensor's elements, times factors."""

    tensor: Tensor
    factors: list[Scalar]


def sizes_of(matmul: Operation) -> tuple[int, int, int]:
    """The number of matrices in a matmul's result, and their rows and columns."""
    *batch, rows, columns = as_tensor(matmul.output).shape
    return math.prod(batch), rows, columns


def matrices_of(
    matmul: Operation, place: int, is_transposed: bool, dtype: DataType, casts: dict[Tensor, Tensor]
) -> Matrices:
    """An operand in `dtype`, as `torch.matmul` would take it or else transposed.

    `casts` has each source that has been met so far, in that dtype.
    """
    source, path = _source(matmul.tensor_inputs[place], dtype)
    tensor, factors = casts.setdefault(source, cast_tensor(source, dtype)), []
    for op in reversed(path):
        if op.name in _MOVES:
            tensor = moved(op.name, tensor, op.dims, op.amounts)
        elif scaled := scalar_factor(op):
            factors.append(scaled[1])
    order = operand_orders(matmul)[place]
    if (order != sorted(order)) != is_transposed:
        tensor = moved(
            "permute", tensor, [*range(tensor.rank - 2), tensor.rank - 1, tensor.rank - 2]
        )
    batch, matrix = as_tensor(matmul.output).shape[:-2], tensor.shape[-2:]
    if tensor.shape[:-2] != batch:
        tensor = reshaped(tensor, [1] * (len(batch) + 2 - tensor.rank) + [*tensor.shape])
        tensor = moved("expand", tensor, (), [*batch, *matrix])
    return Matrices(reshaped(tensor, [math.prod(batch), *matrix]), factors)


def _source(operand: Tensor, dtype: DataType) -> tuple[Tensor, list[Operation]]:
    """The earliest tensor that an operand only moves or scales, and the ops back to there."""
    tensor, path, found = operand, list[Operation](), None
    while True:
        is_scaled = any(map(scalar_factor, path))
        is_smaller = found and typical(tensor.size) < typical(found[0].size) and not is_scaled
        if tensor.dtype is dtype or is_smaller:
            found = tensor, [*path]
        if (op := tensor.definition) is None:
            break
        if scaled := scalar_factor(op):
            tensor = scaled[0]
        elif op.name in (*_COPIES, *_MOVES) or is_widening_or_rounding(op, dtype):
            tensor = op.tensor_inputs[0]
        else:
            break
        path.append(op)
    if found is None:
        raise MismatchError("its matmuls have different dtypes")
    return found


def is_widening_or_rounding(op: Operation, dtype: DataType) -> bool:
    """Whether an op casts between float32 and the dtype of attention's operands."""
    return op.name == "cast" and {op.inputs[0].dtype, op.output.dtype} <= {dtype, DataType.Float}
