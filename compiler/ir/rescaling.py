"""Multiplications by powers of two, which keep a variance's sums from overflowing.

The values are scaled before they are summed for the mean, and the deviations before they are
squared. So neither that sum nor the square of the mean's own rounding error overflows. The scalings
are exact and are undone again, so a problem's key and name leave them out.
"""

from __future__ import annotations

from compiler.ir.dtypes import DataType
from compiler.ir.graph import Fusion, Operation, Scalar, Value
from compiler.ir.operations import apply, compute


def rescaled(value: Value, factor: Value | float) -> Value:
    """`value` times a power of two, by a `mul` that is marked as a rescaling."""
    factor = Scalar(value.dtype, factor) if isinstance(factor, float) else factor
    result = compute("mul", value, factor)
    assert result.definition is not None
    result.definition.is_rescaling = True
    return result


def deviation_scale(mean: Value, inverse: bool = False) -> Value:
    """What to multiply the deviations from a mean by, before they are squared.

    It is 1 unless the mean is so large that the square of its rounding error could overflow.
    """
    limit = 2.0 ** (64 if mean.dtype is DataType.Float else 512)
    is_huge = apply("gt", [compute("abs", mean), Scalar(mean.dtype, limit)], DataType.Bool)
    factors = (Scalar(mean.dtype, each) for each in (limit if inverse else 1 / limit, 1.0))
    return compute("where", is_huge, *factors)


def unscaled(value: Value) -> Value:
    """The value as it was before any rescaling."""
    while value.definition is not None and value.definition.is_rescaling:
        value = value.definition.inputs[0]
    return value


def without_rescaling(fusion: Fusion) -> list[Operation]:
    """A fusion's operations, less the rescalings and the ops that only compute their factors."""
    needed, kept = set(map(unscaled, fusion.outputs)), []
    for op in reversed(fusion.operations()):
        if not needed.isdisjoint(op.outputs):
            needed.update(map(unscaled, op.inputs))
            kept.append(op)
    return kept[::-1]
