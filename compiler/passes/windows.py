"""Rewrites a window that has too many taps to unroll."""

from __future__ import annotations

import math

from compiler.ir.building import moved, pointwise
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Operation, Tensor
from compiler.ir.operations import apply_to_tensors, cast_tensor
from compiler.ir.ops.windows import MOST_TAPS
from compiler.ir.sizes import dynamic, is_symbolic


def as_reduction_if_large(op: Operation) -> Tensor | None:
    """What replaces a window, or None if it stays."""
    terms, dtype = op.tensor_inputs[0], op.output.dtype
    taps = math.prod(terms.shape[dim] for dim in op.dims)
    if not is_symbolic(taps) and taps <= MOST_TAPS:
        return None
    if op.name == "window_sum":
        return cast_tensor(pointwise("add", moved("sum", terms, op.dims), op.inputs[1]), dtype)
    peak = moved("max", terms, op.dims)
    return cast_tensor(
        peak if op.name == "window_max" else _winning_tap(op, peak, dynamic(taps)), dtype
    )


def _winning_tap(op: Operation, peak: Tensor, taps: int) -> Tensor:
    """The last tap with a NaN, whose score is its number, or else the first with the peak."""
    (terms,) = op.tensor_inputs
    shape = [axis.known_size if n in op.dims else 1 for n, axis in enumerate(terms.axes)]
    numbers = cast_tensor(apply_to_tensors("iota", [], DataType.Int, (), shape), DataType.Int32)
    is_peak = pointwise("eq", terms, moved("broadcast", peak, op.dims))
    scores = pointwise("where", is_peak, pointwise("neg", numbers), -taps)
    scores = pointwise("where", pointwise("isnan", terms), numbers, scores)
    return pointwise("abs", moved("max", scores, op.dims))
