"""The reductions of both frontends. All but sum, prod, max and min are composed of those."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from compiler.errors import ArgumentTypeError, DTypeError, ProgramError, ShapeError
from compiler.frontend.ops.elementwise import Handle, accumulated_type
from compiler.frontend.ops.lengths import as_scalar, product
from compiler.frontend.ops.movement import MovementOps
from compiler.frontend.ops.promotion import require_order
from compiler.ir.building import pointwise
from compiler.ir.domain import positions
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Tensor, Value, as_tensor
from compiler.ir.moments import spread
from compiler.ir.operand import Operand
from compiler.ir.operations import (
    apply,
    apply_to_tensors,
    cast,
    cast_tensor,
    compute,
    constant,
    size_of,
)
from compiler.ir.ops.custom_gradients import mark_gradient
from compiler.runtime.arrays import as_dtype

Dims: TypeAlias = int | Sequence[int] | None


class ReductionOps(MovementOps[Handle]):
    _extremes_need_elements = False  # else `max` of nothing is the lowest value

    def sum(
        self,
        arg: Handle,
        dims: Dims = None,
        keepdim: bool = False,
        dtype: object = None,
        *,
        dim: Dims = None,
    ) -> Handle:
        return self._reduction("sum", arg, dims if dim is None else dim, keepdim, dtype)

    def prod(
        self,
        arg: Handle,
        dims: Dims = None,
        keepdim: bool = False,
        dtype: object = None,
        *,
        dim: Dims = None,
    ) -> Handle:
        return self._reduction("prod", arg, dims if dim is None else dim, keepdim, dtype)

    def max(
        self,
        arg: Handle,
        dims: Dims = None,
        keepdim: bool = False,
        dtype: object = None,
        *,
        dim: Dims = None,
    ) -> Handle:
        return self._reduction("max", arg, dims if dim is None else dim, keepdim, dtype)

    def min(
        self,
        arg: Handle,
        dims: Dims = None,
        keepdim: bool = False,
        dtype: object = None,
        *,
        dim: Dims = None,
    ) -> Handle:
        return self._reduction("min", arg, dims if dim is None else dim, keepdim, dtype)

    def mean(self, arg: Handle, dim: Dims = None, keepdim: bool = False) -> Handle:
        values, axes = _with_axes("mean", self._floats("mean", arg), dim)
        count = as_scalar(product([size_of(values, axis) for axis in axes]))
        divisor = cast(cast(count, DataType.Double), values.dtype)
        result = compute("truediv", _reduce("sum", values, axes), divisor)
        return self._float_result(
            _kept(result, axes) if keepdim and self._tensor("mean", arg).rank else result, arg
        )

    def std(
        self, arg: Handle, dim: Dims = None, correction: float = 1, keepdim: bool = False
    ) -> Handle:
        return self._root(self._moments("std", arg, dim, correction, keepdim)[0])

    def logsumexp(self, arg: Handle, dim: Dims, keepdim: bool = False) -> Handle:
        if not self._operand(arg).dtype.is_inexact:
            arg = self.cast(arg, DataType.Float)
        require_order("logsumexp", self._operand(arg).dtype)
        values, axes = _with_axes("logsumexp", self._floats("logsumexp", arg), dim)
        peak = as_tensor(_kept(_reduce("max", values, axes), axes))
        shift = pointwise("where", pointwise("isinf", peak), 0.0, peak)
        total = _reduce("sum", pointwise("exp", pointwise("sub", values, shift)), axes)
        result = compute("add", compute("log", _kept(total, axes)), shift)
        mark_gradient(result, "logsumexp", [values])
        if not (keepdim and self._tensor("logsumexp", arg).rank):
            result = apply("squeeze", [result], result.dtype, axes)
        return self._float_result(result, arg)

    def any(self, arg: Handle, dim: Dims = None, keepdim: bool = False) -> Handle:
        return self.gt(self._count(self.cast(arg, DataType.Bool), dim, keepdim), 0)

    def all(self, arg: Handle, dim: Dims = None, keepdim: bool = False) -> Handle:
        return self.eq(self._count(self.logical_not(arg), dim, keepdim), 0)

    def _count(self, truths: Handle, dim: Dims, keepdim: bool) -> Handle:
        return self._reduction("sum", truths, dim, keepdim, None)

    def _root(self, squares: Handle) -> Handle:
        """The square root that ends a norm or a deviation, whose gradient at 0 is 0."""
        root = self.sqrt(squares)
        return self.where(self.eq(root, 0), 0.0, root)

    def var(self, arg: Handle, dims: Dims, correction: float = 1, keepdim: bool = False) -> Handle:
        return self._moments("var", arg, dims, correction, keepdim)[0]

    def var_mean(
        self, arg: Handle, dims: Dims, correction: float = 1, keepdim: bool = False
    ) -> tuple[Handle, Handle]:
        return self._moments("var_mean", arg, dims, correction, keepdim)

    def welford(self, arg: Handle, dims: Dims) -> tuple[Handle, Handle, Handle]:
        """The mean, the sum of the squared deviations from it, and the count."""
        squares, mean, count = spread(*_with_axes("welford", self._floats("welford", arg), dims))
        shape = [size_of(mean, axis) for axis in range(mean.rank)]
        counts = self._result(apply("full", [count], DataType.Int, (), shape))
        return self._float_result(mean, arg), self._float_result(squares, arg), counts

    def argmax(self, x: Handle, dim: int | None = None, keepdim: bool = False) -> Handle:
        return self._position_of("max", x, dim, keepdim)

    def argmin(self, x: Handle, dim: int | None = None, keepdim: bool = False) -> Handle:
        return self._position_of("min", x, dim, keepdim)

    def softmax(self, x: Handle, dim: int) -> Handle:
        values, dims = _with_axes("softmax", self._floats("softmax", x), dim)
        peak = _kept(_reduce("max", values, dims), dims)
        powers = compute("exp", compute("sub", values, peak))
        total = _reduce("sum", powers, dims)
        if self._operand(x).dtype.itemsize > 2:
            shares = compute("truediv", powers, _kept(total, dims))
        else:  # a reciprocal's extra rounding does not show, and the sum is at least 1
            shares = compute("mul", powers, _kept(compute("reciprocal", total), dims))
        mark_gradient(shares, "softmax", [values, peak, _kept(total, dims)], dims)
        if self._tensor("softmax", x).rank == 0:
            shares = apply("squeeze", [shares], shares.dtype, dims)
        shares = apply("contiguous", [shares], shares.dtype)  # as PyTorch's is
        return self._float_result(shares, x)

    def _reduction(
        self, name: str, arg: Handle, dims: Dims, keepdim: bool, dtype: object
    ) -> Handle:
        if isinstance(dims, DataType):
            dims, dtype = None, dims
        dtype = None if dtype is DataType.Null else dtype
        given, is_extreme = self._operand(arg).dtype, name in ("max", "min")
        if is_extreme:
            require_order(name, given)
        if is_extreme and dtype is not None:
            raise DTypeError(f"{name} keeps its operand's dtype: cast that, or the result")
        keeps_type = is_extreme or given.is_inexact
        result_type = (
            as_dtype(dtype) if dtype is not None else given if keeps_type else DataType.Int
        )
        if dtype is not None or not keeps_type:
            arg = self.cast(arg, result_type)
        original = self._tensor(name, arg)
        tensor, axes = _with_axes(name, original, dims)
        least = [1] if is_extreme and self._extremes_need_elements else []
        held = accumulated_type(result_type) if self._holds_sums_wide else result_type
        result = apply(name, [tensor], held, axes, least)
        result = _kept(result, axes) if keepdim and original.rank else result
        return self._handle(Operand.of(result, result_type))

    def _moments(
        self, name: str, arg: Handle, dims: Dims, correction: float, keepdim: bool
    ) -> tuple[Handle, Handle]:
        """The variance and the mean."""
        if isinstance(correction, bool) or not isinstance(correction, int | float):
            raise ArgumentTypeError(f"correction must be a number, not {correction!r}")
        if not correction >= 0:
            raise ProgramError(f"correction must be 0 or more, not {correction}")
        original = self._floats(name, arg)
        squares, mean, count = spread(*_with_axes(name, original, dims))
        freedom = compute("sub", cast(count, DataType.Double), constant(float(correction)))
        freedom = cast(compute("maximum", freedom, constant(0.0)), squares.dtype)
        results = [compute("truediv", squares, freedom), mean]
        if keepdim and original.rank:
            results = [_kept(each, _axes(name, original.rank, dims)) for each in results]
        return self._float_result(results[0], arg), self._float_result(results[1], arg)

    def _position_of(self, name: str, x: Handle, dim: int | None, keepdim: bool) -> Handle:
        """The first position of the extreme. As in PyTorch, NaN is more extreme than any number."""
        rank, rounded = self._tensor(f"arg{name}", x).rank, self._operand(x).rounded
        if dim is not None and not hasattr(dim, "__index__"):
            raise ArgumentTypeError(f"arg{name} takes one axis, not {dim!r}")
        require_order(f"arg{name}", rounded.dtype)
        values, axes = _with_axes(name, as_tensor(cast(rounded, rounded.dtype.widened)), dim)
        extreme = _kept(apply(name, [values], values.dtype, axes, [1]), axes)
        is_nan = apply("isnan", [values], DataType.Bool)
        is_hit = compute("logical_or", apply("eq", [values, extreme], DataType.Bool), is_nan)
        shape = [size_of(values, n) if n in axes else 1 for n in range(values.rank)]
        places = apply("iota", [], DataType.Int, amounts=shape)
        first = _reduce("min", compute("where", is_hit, places, constant(2**63 - 1)), axes)
        return self._result(_kept(first, axes) if keepdim and rank else first)

    def _floats(self, name: str, arg: Handle) -> Tensor:
        tensor = self._tensor(name, arg)
        if not (tensor.dtype.is_floating if name == "softmax" else tensor.dtype.is_inexact):
            raise DTypeError(f"{name} takes floats, not {tensor.dtype.value}: cast them")
        return cast_tensor(tensor, tensor.dtype.widened)

    def _float_result(self, value: Value, arg: Handle) -> Handle:
        dtype = self._operand(arg).dtype
        dtype = dtype if dtype.is_narrow else value.dtype
        return self._handle(self._narrow_result(value, dtype, keeps_type=False))


def _with_axes(name: str, tensor: Tensor, dims: Dims) -> tuple[Tensor, list[int]]:
    """The tensor and the axes to reduce. A 0-d tensor is given one axis."""
    if tensor.rank == 0:
        tensor = apply_to_tensors("broadcast", [tensor], tensor.dtype, [0])
        dims = dims or None
    return tensor, _axes(name, tensor.rank, dims)


def _axes(name: str, rank: int, dims: Dims) -> list[int]:
    axes = range(rank) if dims is None else dims if isinstance(dims, Sequence) else [dims]
    if not axes:
        raise ShapeError(f"{name} got an empty list of axes: pass None for all of them")
    return sorted(positions(axes, rank))


def _reduce(name: str, value: Value, axes: Sequence[int]) -> Value:
    return apply(name, [value], value.dtype, axes)


def _kept(value: Value, axes: Sequence[int]) -> Value:
    """A reduction's result with its axes put back as broadcasts, as by `keepdim`."""
    return apply("broadcast", [value], value.dtype, axes)
