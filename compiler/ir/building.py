"""Shorthands for writing graphs of ops that need no type promotion."""

from __future__ import annotations

import math
from collections.abc import Sequence

from compiler.ir.dtypes import DataType, Number
from compiler.ir.graph import Amount, Operation, Scalar, Tensor, Value
from compiler.ir.operations import apply_to_tensors, cast, cast_tensor, constant, size_scalar
from compiler.ir.ops.pointwise import POINTWISE
from compiler.ir.ops.record import Typing
from compiler.ir.ops.views import TO_THE_END
from compiler.ir.sizes import as_argument, is_size, is_static


def operand_of(given: Value | Number, dtype: DataType) -> Value:
    """A value as it is, or a number as a scalar. Only a static size enters the source."""
    if isinstance(given, Value):
        return given if isinstance(given, Tensor) else cast(given, dtype)
    is_argument = is_size(given) and not is_static(given)
    return cast(size_scalar(given) if is_argument else constant(given), dtype)  # type: ignore[arg-type]


def pointwise(name: str, *operands: Value | Number) -> Tensor:
    """A pointwise op. Any numbers and scalars take the type of its last tensor."""
    dtype = next(each.dtype for each in reversed(operands) if isinstance(each, Tensor))
    result = DataType.Bool if POINTWISE[name].typing is Typing.PREDICATE else dtype
    return apply_to_tensors(name, [operand_of(each, dtype) for each in operands], result)


def moved(name: str, x: Tensor, dims: Sequence[int] = (), amounts: Sequence[Amount] = ()) -> Tensor:
    """A movement, or a reduction, that keeps its operand's dtype."""
    return apply_to_tensors(name, [x], x.dtype, dims, list(map(_amount, amounts)))


def reduced_keeping(name: str, x: Tensor, dim: int) -> Tensor:
    """A reduction that keeps its axis, with a size of 1."""
    return moved("broadcast", moved(name, x, [dim]), [dim])


def softmax_shift(peak: Tensor) -> Tensor:
    """What to subtract from a row before `exp`: its peak, or 0 if it is wholly masked."""
    return pointwise("where", pointwise("eq", peak, -math.inf), 0.0, peak)


def reshaped(x: Tensor, shape: Sequence[Amount]) -> Tensor:
    return moved("reshape", x, (), shape)


def counting(size: Amount, axis: int = 0, rank: int = 1) -> Tensor:
    """The int32 positions along one axis of `rank`, with a size of 1 on the others."""
    shape = [_amount(size) if place == axis else 1 for place in range(rank)]
    return cast_tensor(apply_to_tensors("iota", [], DataType.Int, (), shape), DataType.Int32)


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector as one axis of `rank`, with a size of 1 on the others."""
    return moved("broadcast", vector, [place for place in range(rank) if place != axis])


def sliced(x: Tensor, dim: int, start: Amount, end: Amount) -> Tensor:
    bounds: list[Amount] = [0, TO_THE_END, 1] * x.rank
    bounds[3 * dim : 3 * dim + 2] = map(_amount, (start, end))
    return apply_to_tensors("slice", [x], x.dtype, (), bounds)


def padded(x: Tensor, dim: int, before: int, after: int, fill: Number | Scalar) -> Tensor:
    widths: list[Amount] = [0, 0] * x.rank
    widths[2 * dim : 2 * dim + 2] = map(_amount, (before, after))
    return apply_to_tensors("pad", [x, operand_of(fill, x.dtype)], x.dtype, (), widths)


def looked_up(x: Tensor, positions: Tensor, dim: int = 0) -> Tensor:
    """`take_along_axis` at positions that are known to be in range. A vector serves any rank."""
    positions = positions if positions.rank == x.rank else along(positions, dim, x.rank)
    return apply_to_tensors("lookup", [stretchable(x), stretchable(positions)], x.dtype, [dim])


def stretchable(x: Tensor) -> Tensor:
    """The tensor with each axis of size 1 made a broadcast, which a definition's may not be."""
    dims = [n for n, axis in enumerate(x.axes) if axis.is_unit and not axis.is_broadcast()]
    return moved("broadcast", moved("squeeze", x, dims), dims) if dims else x


def _amount(size: Amount) -> Amount:
    return size if isinstance(size, Scalar) else as_argument(size)


def repeated(op: Operation, operands: Sequence[Value], dtype: DataType | None = None) -> Tensor:
    """The result of the same op on other operands, by default in the same dtype."""
    result = apply_to_tensors(op.name, operands, dtype or op.output.dtype, op.dims, op.amounts)
    assert result.definition is not None
    result.definition.flags, result.definition.location = op.flags, op.location
    return result
