"""The scans, sorts and scatter of both frontends, around the ops of `ir/ops/extern.py`."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

from compiler.errors import ArgumentTypeError, DTypeError, ShapeError
from compiler.frontend.ops.creation import CreationOps
from compiler.frontend.ops.elementwise import Handle, accumulated_type
from compiler.frontend.ops.movement import Size
from compiler.frontend.ops.promotion import require_order
from compiler.ir.domain import position
from compiler.ir.dtypes import DataType, Number
from compiler.ir.graph import Amount, Scalar, Value
from compiler.ir.operand import Operand
from compiler.ir.operations import apply, cast, compute, constant, iota_along
from compiler.ir.ops.extern import SCANS


class OrderingOps(CreationOps[Handle]):
    _scans_widen = False  # whether a running sum or product of integers is an int64

    def cumsum(self, arg: Handle, dim: int, init: Handle | Number | None = None) -> Handle:
        return self._scan("cumsum", arg, dim, init)

    def cumprod(self, arg: Handle, dim: int, init: Handle | Number | None = None) -> Handle:
        return self._scan("cumprod", arg, dim, init)

    def cummax(self, arg: Handle, dim: int, init: Handle | Number | None = None) -> Handle:
        return self._scan("cummax", arg, dim, init)

    def cummin(self, arg: Handle, dim: int, init: Handle | Number | None = None) -> Handle:
        return self._scan("cummin", arg, dim, init)

    def argsort(
        self, arg: Handle, dim: int, descending: bool = False, stable: bool = False
    ) -> Handle:
        """The positions that sort a tensor along `dim`. The sort is stable whatever `stable` is."""
        if self._tensor("argsort", arg).rank == 0:
            return self.squeeze(self.argsort(self.broadcast(arg, [True]), dim), [0])
        return self._positions("argsort", arg, dim, [int(bool(descending))])

    def topk(
        self,
        arg: Handle,
        k: Size[Handle],
        dim: int = -1,
        largest: bool = True,
        sorted: bool = False,
    ) -> tuple[Handle, Handle]:
        """The `k` largest or smallest values, and their positions.

        They are always sorted, and ties keep their order.
        """
        if self._tensor("topk", arg).rank == 0:
            values, places = self.topk(self.broadcast(arg, [True]), k, dim)
            return self.squeeze(values, [0]), self.squeeze(places, [0])
        places = self._positions("topk", arg, dim, [int(bool(largest)), self._amount(k)])
        return self.gather(arg, places, dim), places

    def scatter(self, arg: Handle, index: Handle, src: Handle | Number, dim: int) -> Handle:
        """A copy of `arg`, with `src` written at the positions that `index` gives along `dim`.

        The array library only finds the last write to each place, and a gather moves the data. So
        the result is the same on every run and for every dtype, and the library sees only indices
        that a kernel has checked.
        """
        rank, dtype = self._tensor("scatter", arg).rank, self._operand(arg).dtype
        has_source = self._operand(src).is_tensor
        ranks = [self._tensor("scatter", each).rank for each in (arg, index, src)[: 2 + has_source]]
        if len(set(ranks)) > 1:
            raise ShapeError(f"scatter needs tensors of one rank, but got the ranks {ranks}")
        if has_source and (given := self._operand(src).dtype) is not dtype:
            raise DTypeError(f"scatter cannot write {given.value} into {dtype.value}: cast it")
        if rank == 0:
            arg, index = (self.broadcast(each, [True]) for each in (arg, index))
            src = self.reshape(src, [1]) if has_source else src  # type: ignore[arg-type]
            return self.squeeze(self.scatter(arg, index, src, dim), [0])

        dim = position(dim, rank)
        sizes = [*self._sizes_of(arg), *(self._sizes_of(src) if has_source else ())]
        writes = self._last_writes(index, dim, sizes)
        rest: list[Size[Handle]] = []  # pad widths, from the index's shape to the target's
        for axis in reversed(range(rank)):
            rest += 0, 0 if axis == dim else self.sub(self.size(arg, axis), self.size(index, axis))
        if has_source:
            shifted = self.pad(src, [0, 0] * (rank - 1 - dim) + [1, 0])  # type: ignore[arg-type]
            src = self.pad(self.gather(shifted, writes, dim), rest)
        else:
            src = self.cast(self._result(self._fill("scatter's value", src, dtype)), dtype)
        written = self.where(self.gt(self.pad(writes, rest), 0), src, arg)
        return self._move("contiguous", written)

    def triu(self, arg: Handle, diagonal: int = 0) -> Handle:
        if (rank := self._tensor("triu", arg).rank) < 2:
            raise ShapeError(f"triu needs a tensor with 2 or more axes, and this one has {rank}")
        if isinstance(diagonal, bool) or not hasattr(diagonal, "__index__"):
            raise ArgumentTypeError(f"triu's diagonal must be an int, not {diagonal!r}")
        rows, columns = (self._counting(arg, dim) for dim in (rank - 2, rank - 1))
        return self.where(
            self.ge(self.sub(columns, rows), self._whole_number(diagonal)), arg, False
        )

    def _whole_number(self, number: int) -> int:
        """An option that must be an int, in the form that ops take as an operand."""
        return operator.index(number)

    def _scan(self, name: str, arg: Handle, dim: int, init: Handle | Number | None) -> Handle:
        tensor, dtype = self._tensor(name, arg), self._operand(arg).dtype
        if tensor.rank == 0:
            raise ShapeError(f"{name} needs a tensor with an axis to scan")
        dims, is_extreme = [position(dim, tensor.rank)], name in ("cummax", "cummin")
        if self._scans_widen and not (is_extreme or dtype.is_inexact):
            dtype = DataType.Int
        values = cast(tensor, dtype.widened)
        if dtype is DataType.Bool:  # whose sum is its maximum, and whose product is its minimum
            name, is_extreme = "cummax" if name in ("cumsum", "cummax") else "cummin", True
        if is_extreme:
            keys = _sortable(name, values)
            scanned = _unsortable(apply(name, [keys], keys.dtype, dims), values.dtype)
        else:
            signed = cast(values, DataType.Int) if dtype is DataType.UInt64 else values
            scanned = cast(apply(name, [signed], signed.dtype, dims), values.dtype)
        if init is not None:
            first = cast(self._fill(f"{name}'s init", init, dtype), values.dtype)
            scanned = compute(SCANS[name], scanned, first)
        held = accumulated_type(dtype) if self._holds_sums_wide else dtype
        return self._handle(Operand.of(cast(scanned, held), dtype))

    def _positions(self, name: str, arg: Handle, dim: int, amounts: Sequence[Amount]) -> Handle:
        """The positions that sort a tensor, by the array library's `argsort`."""
        tensor = self._stored(name, arg)
        keys = _sortable(name, tensor)
        # A GPU's radix sort sees the sign bit of a NaN, and may see that of a zero, so both are
        # made canonical.
        if keys.dtype.is_floating:
            wide = cast(keys, keys.dtype.widened)
            wide = compute("add", wide, cast(constant(0.0), wide.dtype))
            is_nan = apply("isnan", [wide], DataType.Bool)
            wide = compute("where", is_nan, cast(constant(math.nan), wide.dtype), wide)
            keys = wide if keys.dtype.is_float8 else cast(wide, keys.dtype)
        dims = [position(dim, tensor.rank)]
        return self._result(apply("argsort", [keys], DataType.Int, dims, amounts))

    def _last_writes(self, index: Handle, dim: int, sizes: Sequence[Amount]) -> Handle:
        """For each place along `dim`, 1 + the position of the last index that names it, or 0."""
        self._indices("scatter", index)
        size = sizes[dim]
        length = self._result(size) if isinstance(size, Scalar) else size
        places = self._take(self.iota(length), index, 0)  # checked, and counted from the start
        numbers = self.cast(self.add(self._counting(index, dim), 1), DataType.Int32)
        numbers = self.expand(numbers, self.shape(index))
        operands = [self._operand(self.set(each)).value for each in (places, numbers)]
        return self._result(apply("scatter_max", operands, DataType.Int32, [dim], sizes))

    def _counting(self, arg: Handle, dim: int) -> Handle:
        """The positions along one of a tensor's axes, which broadcast along its later axes."""
        sizes = self._sizes_of(arg)[dim:]
        return self._result(iota_along(sizes[0], 0, len(sizes)))


def _sortable(name: str, value: Value) -> Value:
    """Keys that are in the same order as the values, of a type that every library can compare."""
    require_order(name, value.dtype)
    if value.dtype is DataType.UInt64:
        return compute("bitwise_xor", cast(value, DataType.Int), constant(-(2**63)))
    return cast(value, DataType.UInt8) if value.dtype is DataType.Bool else value


def _unsortable(value: Value, dtype: DataType) -> Value:
    if dtype is DataType.UInt64:
        value = compute("bitwise_xor", value, constant(-(2**63)))
    return cast(value, dtype)
