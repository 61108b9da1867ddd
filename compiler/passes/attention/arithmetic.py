"""Builds the work on each score in few instructions, since with small heads those bound the time.

Constant factors are gathered and kept outermost, where a kernel can fold them into its exponent or
its results. A product that is only added to becomes an `fma`. The forward and the backward pass
both get their scores from here, and so agree on every bit of a large one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from compiler.ir.dtypes import DataType
from compiler.ir.graph import Operation, Scalar, Tensor, Value
from compiler.ir.operations import apply, apply_to_tensors, cast, cast_tensor

_DIVISIONS = ("div", "truediv")


def as_scalar(value: Value) -> Scalar | None:
    """The scalar that a value is, or that it has in all its elements."""
    if isinstance(value, Scalar):
        return value
    op = value.definition
    if op and op.name == "full":
        return as_scalar(op.inputs[0])
    if op and (op.may_view or op.name in ("cast", "set")) and (own := as_scalar(op.inputs[0])):
        return as_scalar(cast(own, value.dtype))
    return None


def scalar_factor(op: Operation | None) -> tuple[Tensor, Scalar] | None:
    """The tensor and the scalar that an op multiplies, if it does so in float32."""
    if op is None or op.name not in ("mul", *_DIVISIONS) or op.output.dtype is not DataType.Float:
        return None
    for tensor, other in (op.inputs, op.inputs[::-1]) if op.name == "mul" else (op.inputs,):
        is_whole = isinstance(tensor, Tensor) and isinstance(op.output, Tensor)
        if is_whole and tensor.shape == op.output.shape and (factor := as_scalar(other)):  # type: ignore[union-attr]
            inverse = apply("reciprocal", [factor], factor.dtype) if op.name != "mul" else factor
            assert isinstance(tensor, Tensor)
            assert isinstance(inverse, Scalar)
            return tensor, inverse
    return None


def scaled(tensor: Tensor, factor: Value) -> Tensor:
    if isinstance(factor, Scalar) and (inner := scalar_factor(tensor.definition)):
        tensor, factor = inner[0], apply("mul", [inner[1], factor], DataType.Float)
    if isinstance(factor, Scalar) and factor.constant == 1:
        return tensor
    return apply_to_tensors("mul", [tensor, factor], DataType.Float)


def computed(name: str, operands: Sequence[Value], dtype: DataType) -> Tensor:
    """A pointwise op on scores, or something equal to it but for rounding."""
    result = apply_to_tensors(name, operands, dtype)
    if own := scalar_factor(result.definition):
        return scaled(*own)
    for place, operand in enumerate(operands):
        if not (
            inner := scalar_factor(operand.definition if isinstance(operand, Tensor) else None)
        ):
            continue
        others = [*operands[:place], *operands[place + 1 :]]
        if name == "add":
            return apply_to_tensors("fma", [*inner, *others], dtype)
        is_kept = name == "where" and _is_positive(inner[1]) and _is_limit(others[1])
        if is_kept or (name == "mul" and _is_moderate(inner[1])):
            unscaled = [*operands[:place], inner[0], *operands[place + 1 :]]
            return scaled(computed(name, unscaled, dtype), inner[1])
    return result


def after_cast(tensor: Tensor, dtype: DataType) -> Tensor:
    """Scores stay in float32. Only a sum's rounding to float16 is kept, which a mask relies on."""
    op = tensor.definition
    is_kept = dtype is DataType.Half and op is not None and op.name in ("add", "fma")
    return cast_tensor(cast_tensor(tensor, dtype), tensor.dtype) if is_kept else tensor


def _is_positive(factor: Scalar) -> bool:
    return isinstance(factor.constant, float) and 0 < factor.constant < math.inf


def _is_moderate(factor: Scalar) -> bool:
    return isinstance(factor.constant, float) and 2**-16 < abs(factor.constant) < 2**16


def _is_limit(value: Value) -> bool:
    """Whether no positive factor changes a value."""
    return isinstance(value, Scalar) and value.constant in (0, -math.inf)
