"""Writes a sum of a few large slices as additions, where its result is then moved about.

A reduction's kernel cannot permute or slice its totals, so they would be stored and read again. The
gradient of grouped-query attention's repeated heads is such a sum.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from compiler.ir.graph import Operation, Tensor, Value
from compiler.ir.operations import apply_to_tensors, cast_tensor
from compiler.ir.pointwise import POINTWISE

_MOST_TERMS = 8
_LEAST_RESULTS = 2**16
_MOVES = ("permute", "slice", "pad", "cat")
_CARRIERS = (*POINTWISE, "cast", "reshape", "broadcast", "squeeze")


def short_sums(operations: Sequence[Operation]) -> set[Value]:
    moved = set[Value]()
    for op in reversed(operations):
        if op.name in _MOVES or (op.name in _CARRIERS and op.output in moved):
            moved.update(op.inputs)
    return {op.output for op in operations if op.output in moved and _is_short(op)}


def as_additions(op: Operation) -> Tensor:
    (operand,), dtype = op.tensor_inputs, op.output.dtype
    wide = cast_tensor(operand, dtype.widened)
    terms = (
        apply_to_tensors("select", [wide], wide.dtype, op.dims, [place])
        for place in range(operand.shape[op.dims[0]])
    )
    total = functools.reduce(lambda a, b: apply_to_tensors("add", [a, b], wide.dtype), terms)
    return apply_to_tensors("contiguous", [cast_tensor(total, dtype)], dtype)  # as the sum would be


def _is_short(op: Operation) -> bool:
    if op.name != "sum" or len(op.dims) != 1 or not op.output.dtype.is_floating:
        return False
    (operand,), (dim,) = op.tensor_inputs, op.dims
    count = operand.shape[dim]
    is_large = operand.size >= count * _LEAST_RESULTS
    return 1 < count <= _MOST_TERMS and is_large and operand.strides[dim] > 1
