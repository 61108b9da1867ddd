"""Rewrites a window that has too many taps to unroll."""

from __future__ import annotations

import math

from compiler.ir.building import moved, pointwise
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Operation, Tensor, as_tensor
from compiler.ir.layout import allocated
from compiler.ir.operations import apply_to_tensors, cast_tensor
from compiler.ir.ops.windows import MOST_TAPS
from compiler.ir.sizes import dynamic, is_symbolic
from compiler.ir.strides import same_strides


def as_reduction_if_large(op: Operation) -> Tensor | None:
    """What replaces a window, in the same layout, or None if it stays."""
    terms, old = op.tensor_inputs[0], as_tensor(op.output)
    taps = math.prod(terms.shape[dim] for dim in op.dims)
    if not is_symbolic(taps) and taps <= MOST_TAPS:
        return None
    if op.name == "window_sum":
        new = pointwise("add", moved("sum", terms, op.dims), op.inputs[1])
    else:
        peak = moved("max", terms, op.dims)
        new = peak if op.name == "window_max" else _winning_tap(op, peak, dynamic(taps))
    new, order = allocated(cast_tensor(new, old.dtype)), map(old.axes.index, old.layout.axes)
    is_alike = same_strides(old.shape, old.strides, new.strides)
    return new if is_alike else moved("stride_order", new, list(order))


def _winning_tap(op: Operation, peak: Tensor, taps: int) -> Tensor:
    """The last tap with a NaN, whose score is its number, or else the first with the peak."""
    (terms,) = op.tensor_inputs
    shape = [axis.known_size if n in op.dims else 1 for n, axis in enumerate(terms.axes)]
    numbers = cast_tensor(apply_to_tensors("iota", [], DataType.Int, (), shape), DataType.Int32)
    is_peak = pointwise("eq", terms, moved("broadcast", peak, op.dims))
    scores = pointwise("where", is_peak, pointwise("neg", numbers), -taps)
    scores = pointwise("where", pointwise("isnan", terms), numbers, scores)
    return pointwise("abs", moved("max", scores, op.dims))
