"""Rewrites a window that has too many taps to unroll, or whose weights lie badly for its image."""

from __future__ import annotations

import math

from compiler.ir.building import moved, pointwise
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Operation, Tensor, as_tensor
from compiler.ir.layout import allocated
from compiler.ir.operations import apply_to_tensors, cast_tensor
from compiler.ir.ops.windows import MOST_TAPS
from compiler.ir.sizes import dynamic, is_symbolic, typical

_LARGE = 2**22  # terms, from which a launch that turns the weights pays


def rewrite_window(op: Operation) -> Tensor | None:
    """What replaces a window, or None if it stays."""
    return _as_reduction_if_large(op) or _with_turned_weights(op)


def _with_turned_weights(op: Operation) -> Tensor | None:
    """A channels-last convolution's sum, over a copy of its weights that has the channels last too.

    A warp's lanes have adjacent channels, whose weights would otherwise lie a whole filter apart.
    """
    terms, result = op.tensor_inputs[0], as_tensor(op.output)
    product = terms.definition
    if not (
        product
        and product.name == "mul"
        and result.layout.moving_axes
        and len(product.tensor_inputs) == 2
    ):
        return None
    (image, weights), lanes = (
        product.tensor_inputs,
        result.axes.index(result.layout.moving_axes[-1]),
    )
    if typical(terms.size) < _LARGE or weights.rank != terms.rank:
        return None
    moving = [weights.axes.index(axis) for axis in allocated(weights).layout.moving_axes]
    if {*moving} - {*op.dims} != {lanes} or moving[-1] == lanes or lanes == result.rank - 1:
        return None
    turned = moved("segment_set", weights)
    turned.order = (*(n for n in range(weights.rank) if n != lanes), lanes)
    operands = [pointwise("mul", image, turned), *op.inputs[1:]]
    return apply_to_tensors(op.name, operands, result.dtype, op.dims)


def _as_reduction_if_large(op: Operation) -> Tensor | None:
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
