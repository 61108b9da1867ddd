"""The indexed stores of both frontends. Each gives a new tensor, with the same bits on every run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from compiler.errors import DTypeError, ProgramError, ShapeError
from compiler.frontend.ops.creation import CreationOps
from compiler.frontend.ops.elementwise import Handle
from compiler.frontend.ops.promotion import require_order
from compiler.ir.domain import IterDomain, position
from compiler.ir.dtypes import Number
from compiler.ir.graph import Amount
from compiler.ir.operand import Operand
from compiler.ir.operations import apply, apply_to_tensors, cast
from compiler.ir.ops.scatters import SCATTERS
from compiler.ir.shapes import differ
from compiler.ir.sizes import equal, is_size

_REDUCTIONS = {"sum": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}


class ScatterOps(CreationOps[Handle]):
    def scatter(self, arg: Handle, index: Handle, src: Handle | Number, dim: int) -> Handle:
        """A copy of `arg`, with `src` written at the positions that `index` gives along `dim`."""
        return self._by_element("scatter", arg, dim, index, src, None)

    def scatter_add(self, arg: Handle, dim: int, index: Handle, src: Handle) -> Handle:
        return self._by_element("scatter_add", arg, dim, index, src, "add")

    def scatter_reduce(
        self, arg: Handle, dim: int, index: Handle, src: Handle, reduce: str
    ) -> Handle:
        """A copy of `arg`, in which each place is reduced with the values that `index` sends there."""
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
        if any(n != place and differ(*pair) for n, pair in enumerate(self._axes_of(arg, source))):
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
        """Stores each element of `src` at the position that `index`, which may be smaller, has for it."""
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
            src = self._move("slice", src, amounts=[n for size in shape for n in (0, size, 1)])  # type: ignore[arg-type]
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
