"""Simplifies scans: one along an axis of size 1 is a copy, and a flipped one runs backward."""

from __future__ import annotations

from compiler.ir.graph import Operation, Tensor
from compiler.ir.operations import apply_to_tensors, cast_tensor
from compiler.ir.ops.scans import REVERSED, is_reversed


def simplify_scan(op: Operation) -> Tensor | None:
    """What replaces a scan or a flip, or None if it stays.

    The gradient of a scan is spelled as a flip, a scan and a flip. The last flip moves before the
    scan, where it cancels the first.
    """
    (operand,), dtype = op.tensor_inputs, op.output.dtype
    if op.is_scan:
        is_copy = operand.shape[op.dims[0]] == 1
        return apply_to_tensors("set", [cast_tensor(operand, dtype)], dtype) if is_copy else None
    casts = []
    while (source := operand.definition) and source.name in ("cast", "set"):
        casts.append(operand.dtype)
        (operand,) = source.tensor_inputs
    if source is None or not source.is_scan or source.dims[0] not in op.dims:
        return None
    (terms,), direction = source.tensor_inputs, () if is_reversed(source) else REVERSED
    flipped = apply_to_tensors("flip", [terms], terms.dtype, op.dims)
    result = apply_to_tensors(source.name, [flipped], operand.dtype, source.dims, direction)
    for each in reversed(casts):
        result = cast_tensor(result, each)
    return result
