"""The scans and sorts of both frontends."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from compiler.errors import ArgumentTypeError, DTypeError, ShapeError
from compiler.frontend.ops.creation import CreationOps
from compiler.frontend.ops.elementwise import Handle, accumulated_type
from compiler.frontend.ops.movement import Size
from compiler.frontend.ops.promotion import require_order
from compiler.ir.domain import position
from compiler.ir.dtypes import DataType, Number
from compiler.ir.graph import Amount, Value
from compiler.ir.operand import Operand
from compiler.ir.operations import apply, cast, compute, constant, iota_along
from compiler.ir.ops.catalog import OPS
from compiler.ir.ops.record import Scan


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

    def logcumsumexp(self, arg: Handle, dim: int) -> Handle:
        if not (dtype := self._operand(arg).dtype).is_floating:
            raise DTypeError(f"logcumsumexp takes real floats, not {dtype.value}: cast them")
        return self._scan("logcumsumexp", arg, dim, None)

    def sort(
        self, arg: Handle, dim: int = -1, descending: bool = False, stable: bool = False
    ) -> tuple[Handle, Handle]:
        """The values in order along `dim`, and their positions. The sort is always stable."""
        places = self.argsort(arg, dim, descending)
        return self._at(arg, places, dim), places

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
        return self._at(arg, places, dim), places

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
        if is_extreme:
            require_order(name, dtype)
        elif dtype is DataType.Bool:  # whose sum is its maximum, and whose product is its minimum
            name = "cummax" if name == "cumsum" else "cummin"
        held, kind = accumulated_type(dtype) if self._holds_sums_wide else dtype, OPS[name]
        assert isinstance(kind, Scan)
        values = cast(tensor, dtype.widened)
        scanned = apply(name, [values], held if init is None else values.dtype, dims)
        if init is not None:
            first = cast(self._fill(f"{name}'s init", init, dtype), values.dtype)
            scanned = compute(kind.combine, scanned, first)
        return self._handle(Operand.of(cast(scanned, held), dtype))

    def _positions(self, name: str, arg: Handle, dim: int, amounts: Sequence[Amount]) -> Handle:
        """The positions that sort a tensor."""
        tensor = self._stored(name, arg)
        dims = [position(dim, tensor.rank)]
        return self._result(
            apply("argsort", [_sortable(name, tensor)], DataType.Int, dims, amounts)
        )

    def _at(self, arg: Handle, places: Handle, dim: int) -> Handle:
        """A tensor's values at the positions that sort it."""
        source, positions = self._stored("sort", arg), self._tensor("sort", places)
        if source.rank == 0:
            return self.set(arg)
        found = apply("lookup", [source, positions], source.dtype, [position(dim, source.rank)])
        return self._move("contiguous", self._result(found))

    def _counting(self, arg: Handle, dim: int) -> Handle:
        """The positions along one of a tensor's axes, which broadcast along its later axes."""
        sizes = self._sizes_of(arg)[dim:]
        return self._result(iota_along(sizes[0], 0, len(sizes)))


def _sortable(name: str, value: Value) -> Value:
    """Keys that are in the same order as the values, of a type that every library can compare."""
    require_order(name, value.dtype)
    if value.dtype is DataType.UInt64:
        return compute("bitwise_xor", cast(value, DataType.Int), constant(-(2**63)))
    if value.dtype.is_float8:
        return cast(value, value.dtype.widened)
    return cast(value, DataType.UInt8) if value.dtype is DataType.Bool else value
