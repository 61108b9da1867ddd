"""ATen's elementwise ops, reductions and data movement, where one of our ops is not enough.

Each takes ATen's own arguments. Its result is then cast to the dtype that PyTorch gives it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from compiler.frontend.traced import Traced, ops
from compiler.frontend.traced.shapes import along, count, held, sizes, wide
from compiler.ir.dtypes import DataType, Number
from compiler.ir.graph import Scalar, Tensor, as_tensor
from compiler.ir.operations import apply, constant
from compiler.ir.ops.custom_gradients import mark_gradient
from compiler.ir.ops.views import clamped
from compiler.ir.sizes import ceil_div
from compiler.runtime.arrays import as_dtype

Operand: TypeAlias = Traced | Number
Dims: TypeAlias = int | Sequence[int] | None


def narrowed(x: Traced, dtype: object) -> Traced:
    """Gives `x` a 16-bit dtype, but leaves its value in float32 until it is stored."""
    return ops._handle(ops._narrow_result(x._operand.value, as_dtype(dtype), keeps_type=True))


def plus(a: Operand, sign: Callable[..., Traced], alpha: Operand, *factors: Operand) -> Traced:
    """`sign(a, alpha * b * c)`, where `sign` adds or subtracts, computed in the result's type."""
    if type(alpha) not in (bool, int, float) or alpha != 1:
        factors = (factors[0], alpha, *factors[1:])
    if len(factors) > 1:
        a, *promoted = alike(a, *factors)
        factors = (functools.reduce(ops.mul, promoted),)
    return sign(a, *factors)


def alike(*operands: Operand) -> list[Operand]:
    """The operands, with each traced one of another dtype cast for arithmetic in the common one."""
    dtype = ops._promote(list(map(ops._operand, operands)), has_tensor=True)
    is_other = (isinstance(each, Traced) and each.dtype is not dtype for each in operands)
    pairs = zip(operands, is_other, strict=True)
    return [ops.cast(each, dtype.widened) if other else each for each, other in pairs]


def add_quotient(x: Traced, a: Traced, b: Traced, value: Operand = 1) -> Traced:
    _, dividend, divisor = alike(x, a, b)
    return plus(x, ops.add, value, ops.truediv(dividend, divisor))


def rest(name: str) -> Callable[[Operand, Operand], Traced]:
    """The formula for `fmod` or `remainder`, which rounds a number to a 16-bit tensor's type."""

    def compute(a: Operand, b: Operand) -> Traced:
        dtype = ops._promote([ops._operand(a), ops._operand(b)], has_tensor=True)
        result: Traced = getattr(ops, name)(
            *(ops.cast(x, dtype) if dtype.is_narrow else x for x in (a, b))
        )
        return result

    return compute


def divide(a: Operand, b: Operand, rounding_mode: str | None = None) -> Traced:
    if rounding_mode == "floor":
        return ops.floor_divide(a, b)
    if rounding_mode is None:
        return ops.truediv(a, b)
    left = ops.fmod(a, b)
    if left.dtype.is_floating:
        return ops.trunc(ops.truediv(a, b).to(left.dtype))
    return ops.floor_divide(ops.sub(a, left), b)


def power(a: Operand, b: Operand) -> Traced:
    """`a ** b`. Small whole powers are repeated multiplications, as in PyTorch."""
    if isinstance(a, Traced) and type(b) in (int, float) and b in (1, 2, 3):
        return a if b == 1 else a * a if b == 2 else a * a * a
    return ops.pow(a, b)


def gelu_backward(grad: Traced, x: Traced, approximate: str = "none") -> Traced:
    derivative = ops.gelu_derivative if approximate == "none" else ops.gelu_tanh_derivative
    return grad * derivative(wide(x))


def silu_backward(grad: Traced, x: Traced) -> Traced:
    return grad * ops.silu_derivative(wide(x))


def dropout(
    x: Traced, p: float, train: bool | None, seed: Traced | None = None
) -> tuple[Traced, Traced]:
    if train is False:
        return ops.set(x), ops.full(sizes(x), True, DataType.Bool)
    stream = [] if seed is None else [seed._operand.value, constant(0)]
    kept = ops._result(apply("philox", stream, DataType.Float, (), sizes(x))) >= p
    return x * kept * (0.0 if p == 1 else 1 / (1 - p)), kept


def axes(x: Traced, dims: Dims) -> list[int] | None:
    """ATen's `dim` argument as a list, or None for all axes, which an empty list means to ATen."""
    return None if not x.ndim else [dims] if isinstance(dims, int) else list(dims or ()) or None


def reduction(name: str) -> Callable[..., Traced]:
    def reduce(x: Traced, dim: Dims = None, keepdim: bool = False, dtype: object = None) -> Traced:
        result: Traced = getattr(ops, name)(x, axes(x, dim), keepdim, dtype)
        return result

    return reduce


def truth(name: str) -> Callable[..., Traced]:
    """The formula for `any`, as a "max" of bools, or for `all`, as a "min"."""
    return lambda x, dim=None, keepdim=False: (
        x.to(DataType.Bool)
        if dim == []
        else reduction(name)(x.to(DataType.Bool).to(DataType.Int32), dim, keepdim)
    )


def mean(x: Traced, dim: Dims = None, keepdim: bool = False, dtype: object = None) -> Traced:
    x = wide(x if dtype is None else x.to(dtype))
    return ops.sum(x, axes(x, dim), keepdim) / count(x, axes(x, dim))


def moments(
    x: Traced, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Traced, Traced]:
    return ops.var_mean(x, axes(x, dim), 1 if correction is None else correction, keepdim)


def extreme(name: str) -> Callable[..., tuple[Traced, Traced]]:
    """The formula for `max.dim` or `min.dim`, which give the values and their positions."""

    def find(x: Traced, dim: int, keepdim: bool = False) -> tuple[Traced, Traced]:
        values, places = (
            reduction(name)(x, dim, keepdim),
            getattr(ops, f"arg{name}")(x, dim, keepdim),
        )
        if x.ndim:  # the gradient goes to that position alone, and is not shared among ties
            mark_gradient(held(values), "taken_at", [held(x), held(places)], [dim % x.ndim])
        return values, places

    return find


def transposed(x: Traced, first: int = 0, second: int = -1) -> Traced:
    if x.ndim < 2:
        return x
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return x.permute(order)


def sliced(
    x: Traced, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Traced:
    return x[(slice(None),) * (dim % x.ndim) + (slice(start, end, step),)]


def pieces(x: Traced, lengths: int | Sequence[int], dim: int = 0) -> list[Traced]:
    if not isinstance(lengths, Sequence):
        lengths = [lengths] * ceil_div(sizes(x)[dim], lengths)
    starts = (sum(lengths[:place]) for place in range(len(lengths)))
    return [sliced(x, dim, start, start + n) for start, n in zip(starts, lengths, strict=True)]


def filled(result: Tensor, value: Operand) -> Traced:
    return ops.full(result.shape, value, result.dtype.widened)


def arange(result: Tensor, *bounds: Number) -> Traced:
    start, step = bounds[0] if len(bounds) > 1 else None, bounds[2] if len(bounds) > 2 else None
    if not result.dtype.is_floating:  # PyTorch drops their fractions first
        start, step = (int(each) if isinstance(each, float) else each for each in (start, step))
    is_whole = not any(isinstance(each, float) for each in (start, step))
    return ops.iota(result.shape[0], start, step, DataType.Int if is_whole else DataType.Double)


def spread_slice(
    part: Traced, shape: Sequence[int], dim: int, start: int | None, end: int | None, step: int
) -> Traced:
    """`slice_backward`: the part in the slice's place, with zeros around it and in its gaps."""
    dim, first = dim % part.ndim, clamped(start or 0, shape[dim])
    if step != 1:
        value = as_tensor(part._operand.rounded)
        spread = apply("dilate", [value, Scalar(value.dtype, 0)], value.dtype, [dim], [int(step)])
        part = ops._result(spread)
    after = shape[dim] - first - sizes(part)[dim]
    return ops.pad(part, [0, 0] * (part.ndim - 1 - dim) + [first, after])


def spread_selection(part: Traced, shape: Sequence[int], dim: int, index: int) -> Traced:
    """`select_backward`: the part at `index` along `dim`, with zeros around it."""
    part = ops.broadcast(part, [axis == dim % len(shape) for axis in range(len(shape))])
    return spread_slice(part, shape, dim, index, None, 1)


def with_slice(
    x: Traced,
    part: Traced,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Traced:
    """`slice_scatter`: `x`, with `part` in place of a slice."""
    if step != 1:
        whole = [part.to(x.dtype), ops.full(sizes(part), True, DataType.Bool)]
        new, is_new = (spread_slice(each, sizes(x), dim, start, end, step) for each in whole)
        return ops.where(is_new, new, x)
    first = clamped(start or 0, sizes(x)[dim])
    parts = [sliced(x, dim, 0, first), part.to(x.dtype), sliced(x, dim, first + sizes(part)[dim])]
    return ops.cat([each for each in parts if sizes(each)[dim]], dim)


def with_selection(x: Traced, part: Traced, dim: int, index: int) -> Traced:
    """`select_scatter`: `x`, with `part` at `index` along `dim`."""
    part = ops.broadcast(part, [axis == dim % x.ndim for axis in range(x.ndim)])
    return with_slice(x, part, dim, index)


def scanned(name: str) -> Callable[..., Traced]:
    """The formula for a scan, which ATen allows a tensor with no axes."""

    def scan(x: Traced, dim: int, dtype: object = None) -> Traced:
        x = x if dtype is None else x.to(dtype)
        result: Traced = getattr(ops, name)(x, dim) if x.ndim else ops.set(x)
        return result

    return scan


def running_extreme(name: str) -> Callable[[Traced, int], tuple[Traced, Traced]]:
    """The formula for `cummax` or `cummin`, which also give the extreme's last position."""

    def scan(x: Traced, dim: int) -> tuple[Traced, Traced]:
        x = ops._result((x if x.ndim else x[None])._operand.rounded)
        extremes = scanned(name)(x, dim)
        places = along(ops.iota(sizes(x)[dim]), dim, x.ndim)
        return extremes, ops.cummax(ops.where((x == extremes) | ops.isnan(x), places, 0), dim)

    return scan
