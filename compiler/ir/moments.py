"""Writes the sums from which a mean and a variance come."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from compiler.ir.dtypes import DataType
from compiler.ir.graph import Tensor, Value, as_tensor
from compiler.ir.operations import apply, apply_to_tensors, cast, compute, constant, size_of
from compiler.ir.ops.custom_gradients import mark_gradient
from compiler.ir.rescaling import deviation_scale, rescaled

_MOST_TERMS = 2.0**40  # a mean's terms are divided by this, so that their sum cannot overflow


def spread(x: Tensor, axes: Sequence[int]) -> tuple[Value, Tensor, Value]:
    """The sum of the squared deviations from the mean, the mean and the count.

    It takes two passes. The second also sums the deviations, which cancels the mean's own rounding
    error. Both passes scale their terms by powers of two, which is exact, so that neither the sum
    of the values nor the square of that rounding error can overflow.
    """
    if x.dtype.is_complex:
        parts = (apply_to_tensors(each, [x], x.dtype.real) for each in ("cast", "imag"))
        (first, re, count), (second, im, _) = (spread(part, axes) for part in parts)
        both = apply_to_tensors("complex", [re, im], x.dtype)
        return compute("add", first, second), both, count
    sizes: list[Value] = [size_of(x, axis) for axis in axes]
    count = functools.reduce(functools.partial(compute, "mul"), sizes)
    divisor, zero = (cast(each, x.dtype) for each in (cast(count, DataType.Double), constant(0)))

    total = apply("sum", [rescaled(x, 1 / _MOST_TERMS)], x.dtype, axes)
    mean = rescaled(compute("truediv", total, divisor), _MOST_TERMS)
    centre = apply("broadcast", [mean], mean.dtype, axes)
    scale, inverse = deviation_scale(centre), deviation_scale(mean, inverse=True)
    deviations = compute("sub", rescaled(x, scale), rescaled(centre, scale))
    drift, squares = (
        apply("sum", [d], x.dtype, axes)
        for d in (deviations, compute("mul", deviations, deviations))
    )
    error = compute("truediv", drift, divisor)
    is_finite = apply("isfinite", [error], DataType.Bool)
    corrected = compute("add", mean, rescaled(compute("where", is_finite, error, zero), inverse))
    excess = compute("mul", error, drift)
    # Where the squares overflow, so does the excess, and their difference would be NaN.
    excess = compute("where", apply("isinf", [squares], DataType.Bool), zero, excess)
    squares = compute("maximum", compute("sub", squares, excess), zero)
    squares = rescaled(rescaled(squares, inverse), inverse)
    mark_gradient(corrected, "mean", [x], axes)
    mark_gradient(squares, "squared_deviations", [x, corrected], axes)
    return squares, as_tensor(corrected), count
