"""Arithmetic on sizes that a definition may know only when it is called."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

from compiler.ir.dtypes import DataType
from compiler.ir.graph import Amount, Scalar, Tensor
from compiler.ir.operations import apply, cast, constant, size_of, size_scalar
from compiler.ir.sizes import is_static, is_symbolic, plain


def length_of(x: Tensor, dim: int) -> Amount:
    size = x.axes[dim].size
    return size_of(x, dim) if size is None else plain(size)


def as_scalar(size: Amount, dtype: DataType = DataType.Int) -> Scalar:
    if not isinstance(size, Scalar):
        made = constant(size) if is_static(size) else size_scalar(size)
        assert isinstance(made, Scalar)
        size = made
    converted = cast(size, dtype)
    assert isinstance(converted, Scalar)
    return converted


def _arithmetic(
    name: str, function: Callable[[int, int], int]
) -> Callable[[Amount, Amount], Amount]:
    def compute(a: Amount, b: Amount) -> Amount:
        if not (isinstance(a, Scalar) or isinstance(b, Scalar)):
            return plain(function(a, b))
        result = apply(name, [as_scalar(a), as_scalar(b)], DataType.Int)
        assert isinstance(result, Scalar)
        return result

    return compute


plus, minus = _arithmetic("add", operator.add), _arithmetic("sub", operator.sub)
times, over = _arithmetic("mul", operator.mul), _arithmetic("floor_divide", operator.floordiv)
rest = _arithmetic("remainder", operator.mod)
lesser, greater = _arithmetic("minimum", min), _arithmetic("maximum", max)


def product(sizes: Sequence[Amount]) -> Amount:
    return functools.reduce(times, sizes) if sizes else 1


def over_rounded_up(a: Amount, b: Amount) -> Amount:
    return over(minus(plus(a, b), 1), b)


def whole_ratio(a: Amount, b: Amount) -> int | None:
    """`a / b`, if that is known to be the same whole number in every call."""
    if isinstance(a, Scalar) or isinstance(b, Scalar) or is_symbolic(ratio := a // b):
        return None
    return int(ratio) if ratio and ratio * b == a else None


def fixed(taps: Amount) -> Amount:
    """A number of taps as an int, so that they can be unrolled. A formula gets a guard."""
    return taps if isinstance(taps, Scalar) else int(taps)
