"""The indexed stores of both frontends. Each gives a new tensor, and the same bits each run."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from compiler.errors import DTypeError, ProgramError, ShapeError
from compiler.frontend.ops import lengths as n
from compiler.frontend.ops.bags import Bags
from compiler.frontend.ops.creation import CreationOps
from compiler.frontend.ops.elementwise import Handle
from compiler.frontend.ops.promotion import require_order
from compiler.frontend.ops.reduction import ReductionOps
from compiler.ir.domain import IterDomain, position
from compiler.ir.dtypes import DataType, Number
from compiler.ir.graph import Amount
from compiler.ir.operand import Operand
from compiler.ir.operations import apply, apply_to_tensors, cast, cast_tensor
from compiler.ir.ops.scatters import SCATTERS
from compiler.ir.shapes import differ
from compiler.ir.sizes import equal, is_size

_REDUCTIONS = {"sum": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}


class ScatterOps(CreationOps[Handle], ReductionOps[Handle]):
    def scatter(self, arg: Handle, index: Handle, src: Handle | Number, dim: int) -> Handle:
        """A copy of `arg`, with `src` written at the positions that `index` gives along `dim`."""
        return self._by_element("scatter", arg, dim, index, src, None)

    def scatter_add(self, arg: Handle, dim: int, index: Handle, src: Handle) -> Handle:
        return self._by_element("scatter_add", arg, dim, index, src, "add")

    def scatter_reduce(
        self, arg: Handle, dim: int, index: Handle, src: Handle, reduce: str
    ) -> Handle:
        """A copy of `arg`, with each place reduced with the values that `index` sends there."""
        if reduce not in _REDUCTIONS:
            raise ProgramError(
                f"scatter_reduce's reduce is one of {[*_REDUCTIONS]}, not {reduce!r}"
            )
        return self._by_element("scatter_reduce", arg, dim, index, src, _REDUCTIONS[reduce])

    def index_add(
        self, arg: Handle, dim: int, index: Handle, source: Handle, alpha: Handle | Number = 1
    ) -> Handle:
        if not isinstance(alpha, Number) or alpha != 1:
            self._require_dtype("index_add", arg, source)
            dtype, scaled = (
                self._operand(arg).dtype,
                self._tensor("index_add", self.mul(source, alpha)),
            )
            source = self._handle(Operand.of(cast(scaled, dtype.widened), dtype))
        return self._by_slice("index_add", arg, dim, index, source, "add")

    def index_copy(self, arg: Handle, dim: int, index: Handle, source: Handle) -> Handle:
        return self._by_slice("index_copy", arg, dim, index, source, None)

    def histc(self, arg: Handle, bins: int = 100, min: Number = 0, max: Number = 0) -> Handle:
        """Counts the elements in equal bins from `min` to `max`, or if those are equal, over all.

        If the elements then have no finite range, it reports an index that is out of range.
        """
        dtype, size = self._operand(arg).dtype, n.product(self._sizes_of(arg))
        require_order("histc", dtype)
        if (isinstance(bins, int) and bins < 1) or not -math.inf < min.real <= max.real < math.inf:
            raise ProgramError(f"histc cannot make {bins} bins from {min} to {max}")
        wide = dtype.widened if dtype.is_floating else DataType.Int
        x = self._move(
            "reshape", self.cast(self._result(self._stored("histc", arg)), wide), amounts=[size]
        )
        low, high, skipped = (
            self.cast(min, wide),
            self.cast(max, wide),
            self.cast(0, DataType.Int32),
        )
        if min == max:
            low, high = self.min(x), self.max(x)
            is_flat = self.cast(self.eq(low, high), wide)
            low, high = self.sub(low, is_flat), self.add(high, is_flat)
            skipped = self.where(self.isfinite(self.sub(high, low)), 0, -(2**31))
        is_inside = self.logical_and(self.ge(x, low), self.le(x, high))
        is_counted = self.logical_and(is_inside, self.eq(skipped, 0))
        divide = self.truediv if dtype.is_floating else self.floor_divide
        places = self.cast(
            divide(self.mul(self.sub(x, low), bins), self.sub(high, low)), DataType.Int32
        )
        places = self.where(is_counted, self.minimum(places, self.sub(bins, 1)), skipped)
        zeros, ones = self.full([bins], 0, DataType.Int32), self.cast(is_counted, DataType.Int32)
        return self.cast(self.scatter_add(zeros, 0, places, ones), dtype)

    def embedding_bag(
        self,
        input: Handle,
        weight: Handle,
        offsets: Handle,
        mode: str = "mean",
        per_sample_weights: Handle | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> Handle:
        """Pools the rows of `weight` that each bag names. A bag ends at the next offset."""
        index, starts = (self._indices("embedding_bag", each) for each in (input, offsets))
        table, dtype = self._tensor("embedding_bag", weight), self._operand(weight).dtype
        if (index.rank, table.rank, starts.rank) != (1, 2, 1):
            raise ShapeError("embedding_bag needs a 1-d input, a 2-d weight and 1-d offsets")
        if not dtype.is_floating:
            raise DTypeError(f"embedding_bag takes a weight of real floats, not {dtype.value}")
        if mode not in ("sum", "mean", "max") or (per_sample_weights is not None and mode != "sum"):
            raise ProgramError(
                'a bag\'s mode is "sum", "mean" or "max", and only a sum takes weights'
            )
        rows = cast_tensor(
            self._tensor("embedding_bag", self._take(weight, input, 0)), dtype.widened
        )
        shares = None
        if per_sample_weights is not None:
            shares = cast_tensor(self._tensor("embedding_bag", per_sample_weights), rows.dtype)
        padding = (
            None
            if padding_idx is None
            else n.rest(self._amount(padding_idx), n.length_of(table, 0))
        )
        pooled = Bags(index, starts, include_last_offset, padding).pooled(rows, mode, shares)
        return self.cast(self._result(pooled), dtype)

    def _by_slice(
        self, name: str, arg: Handle, dim: int, index: Handle, source: Handle, combine: str | None
    ) -> Handle:
        """Stores each slice of `source` along `dim` at the position that a vector has for it."""
        rank, axes = self._tensor(name, arg).rank, self._indices(name, index).axes
        if len(axes) > 1:
            raise ShapeError(f"{name} needs a 1-d index, and this one has {len(axes)} axes")
        if rank == 0:
            arg, source = (self.reshape(each, [1]) for each in (arg, source))
            return self.squeeze(self._by_slice(name, arg, dim, index, source, combine), [0])
        if (given := self._tensor(name, source).rank) == 0 and rank == 1:
            source = self.broadcast(source, [True])
        elif given != rank:
            raise ShapeError(f"{name} needs a source with its target's {rank} axes, not {given}")
        place, index = position(dim, rank), index if axes else self.broadcast(index, [True])
        if differ(self._tensor(name, index).axes[0], self._tensor(name, source).axes[place]):
            raise ShapeError(
                f"{name} needs an index for each slice of its source along axis {place}"
            )
        sizes = [-1 if axis == place else size for axis, size in enumerate(self._sizes_of(arg))]
        if any(
            axis != place and differ(*pair) for axis, pair in enumerate(self._axes_of(arg, source))
        ):
            raise ShapeError(
                f"{name}'s source must have its target's sizes, except on axis {place}"
            )
        if not all(map(is_size, sizes)):  # so that a call checks them
            source = self._move("expand", source, amounts=sizes)
        spread = self.broadcast(index, [axis != place for axis in range(rank)])
        return self._indexed_store(name, arg, [place], [spread], source, combine)

    def _by_element(
        self,
        name: str,
        arg: Handle,
        dim: int,
        index: Handle,
        src: Handle | Number,
        combine: str | None,
    ) -> Handle:
        """Stores each element of `src` where `index`, which may be smaller, says."""
        target, is_tensor = self._tensor(name, arg), self._operand(src).is_tensor
        ranks = [self._tensor(name, each).rank for each in (arg, index, src)[: 2 + is_tensor]]
        if len(set(ranks)) > 1:
            raise ShapeError(f"{name} needs tensors of one rank, but got the ranks {ranks}")
        if target.rank == 0:
            arg, index = (self.broadcast(each, [True]) for each in (arg, index))
            src = self.reshape(src, [1]) if is_tensor else src  # type: ignore[arg-type]
            return self.squeeze(self._by_element(name, arg, dim, index, src, combine), [0])

        dtype, shape = self._operand(arg).dtype, self._sizes_of(index)
        if not is_tensor:
            fill = cast(self._fill(f"{name}'s value", src, dtype), dtype.widened)
            src = self.cast(self._result(apply("full", [fill], fill.dtype, (), shape)), dtype)
        elif not all(map(_are_equal, self._sizes_of(src), shape)):
            bounds = [bound for size in shape for bound in (0, size, 1)]
            src = self._move("slice", src, amounts=bounds)  # type: ignore[arg-type]
        return self._indexed_store(name, arg, [position(dim, target.rank)], [index], src, combine)  # type: ignore[arg-type]

    def _indexed_store(
        self,
        name: str,
        arg: Handle,
        dims: Sequence[int],
        indices: Sequence[Handle],
        values: Handle,
        combine: str | None,
    ) -> Handle:
        """Adds one of the ops of ir/ops/scatters.py. Narrow floats are joined in float32."""
        target, dtype = self._stored(name, arg), self._operand(arg).dtype
        self._require_dtype(name, arg, values)
        if combine in ("maximum", "minimum"):
            require_order(name, dtype)
        terms = (
            cast(self._tensor(name, values), dtype.widened)
            if combine
            else self._stored(name, values)
        )
        operands = [terms, target, *(self._indices(name, each) for each in indices)]
        stored = apply_to_tensors(SCATTERS[combine], operands, dtype, dims)
        assert stored.definition is not None
        stored.definition.counts_from_end = self._indices_count_from_end
        return self._result(stored)

    def _axes_of(self, *tensors: Handle) -> Iterator[tuple[IterDomain, ...]]:
        return zip(*(self._tensor("a scatter", each).axes for each in tensors), strict=True)

    def _require_dtype(self, name: str, arg: Handle, values: Handle) -> None:
        if (given := self._operand(values).dtype) is not (dtype := self._operand(arg).dtype):
            raise DTypeError(f"{name} cannot write {given.value} into {dtype.value}: cast it")


def _are_equal(first: Amount, second: Amount) -> bool:
    """Whether two sizes are known to be equal while a program is traced."""
    return is_size(first) and is_size(second) and equal(first, second)
