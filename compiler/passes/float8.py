"""Finds the matmuls of 8-bit floats that a program spells with casts, as PyTorch makes it do.

Tensor cores sum 8-bit floats in some 14 bits. So a matmul that the program has widened to float32
is narrowed only if all that comes of it is rounded to 16 bits anyway.
"""

from __future__ import annotations

from collections.abc import Sequence

from compiler.ir.building import moved, repeated
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Fusion, Operation, Tensor, Value
from compiler.ir.layout import allocated
from compiler.ir.operations import apply_to_tensors, viewed
from compiler.ir.ops.matmuls import MATMULS, operand_orders


def wanted_exactly(fusion: Fusion, operations: Sequence[Operation]) -> set[Value]:
    """The values from which an output follows with no rounding to 16 bits on the way."""
    found: set[Value] = {each for each in fusion.outputs if not each.dtype.is_narrow}
    for op in reversed(operations):
        if not found.isdisjoint(op.outputs):
            found.update(each for each in op.inputs if not each.dtype.is_narrow)
    return found


def on_float8(matmul: Operation) -> Tensor | None:
    """The same matmul without the casts, if both its factors were widened from 8-bit floats."""
    (a, b, *others), dtype = matmul.tensor_inputs, matmul.output.dtype
    is_widened = a.dtype.is_float16 or a.dtype is DataType.Float
    if not (is_widened and (matmul.name in MATMULS or matmul.is_grouped)):
        return None
    left, right = _before_casts(a), _before_casts(b)
    return left and right and apply_to_tensors(matmul.name, [left, right, *others], dtype)


def along_k(matmul: Operation) -> Tensor | None:
    """The same matmul on operands that are contiguous along K, if it computes any that are not.

    Tensor cores take 8-bit floats only so. The kernel that makes one can store it in both layouts.
    """
    given, is_plain = matmul.tensor_inputs, matmul.name in (*MATMULS, "scaled_matmul")
    if not (is_plain and given[0].dtype.is_float8 and given[0].rank == given[1].rank == 2):
        return None
    operands, (left, right) = list(given), operand_orders(matmul)
    for place, order in enumerate((list(left), list(right)[::-1])):
        own, maker = given[place], viewed(allocated(given[place])).definition
        if maker and not maker.is_opaque and 1 not in (own.strides[order[1]], *own.shape):
            operands[place] = moved("stride_order", own, order)
    return None if operands == given else repeated(matmul, operands)


def _before_casts(tensor: Tensor) -> Tensor | None:
    """The same view of the 8-bit floats that a tensor was cast from, or None if there are none."""
    if tensor.dtype.is_signed_float8:
        return tensor
    op = tensor.definition
    if not (op and tensor.dtype.is_floating and not tensor.dtype.is_float8):
        return None
    if not (op.name == "cast" or op.may_view) or not (source := _before_casts(op.tensor_inputs[0])):
        return None
    if op.name == "cast":
        return source
    return apply_to_tensors(op.name, [source], source.dtype, op.dims, op.amounts)
