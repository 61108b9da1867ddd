"""A scatter's entries, its values with their positions, in the forms that lowering needs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from compiler.errors import ShapeError
from compiler.ir.access import access
from compiler.ir.building import counting, moved, pointwise, reshaped, sliced, stretchable
from compiler.ir.graph import Operation, Tensor
from compiler.ir.index import ZERO, Index, Variable
from compiler.ir.operations import apply_to_tensors
from compiler.ir.ops.scatters import MOST_SCATTERED
from compiler.ir.sizes import dynamic, equal, typical


@dataclass(frozen=True)
class Entries:
    """Values along the axis `dim`, with positions on an axis of `size`, which broadcast to them."""

    values: Tensor
    positions: Tensor  # of size 1 on each other axis along which they do not vary
    dim: int
    size: int
    counts_from_end: bool = False
    is_checked: bool = True  # whether the positions are int32, in range and not negative

    @staticmethod
    def of(scatter: Operation) -> list[Entries]:
        """The entries of a scatter, for each axis that it indexes."""
        values, target, *positions = map(stretchable, scatter.tensor_inputs)
        first, from_end = scatter.dims[0], scatter.counts_from_end
        return [
            Entries(values, _narrowed(own, values, first), first, target.shape[n], from_end, False)
            for n, own in zip(scatter.dims, positions, strict=True)
        ]

    @property
    def count(self) -> int:
        return self.values.shape[self.dim]

    @property
    def batch_axes(self) -> list[int]:
        """The other axes along which the positions vary."""
        return [n for n, size in enumerate(self.positions.shape) if size != 1 and n != self.dim]

    @property
    def width(self) -> int:
        """How many values typically share each position."""
        return typical(self.values.size) // typical(self.positions.size)

    @property
    def shape(self) -> tuple[int, ...]:
        """The target's."""
        return (*self.values.shape[: self.dim], self.size, *self.values.shape[self.dim + 1 :])

    def checked(self) -> Entries:
        """The same entries, with positions that are checked wherever a kernel computes them."""
        if self.is_checked:
            return self
        places = counting(self.size, self.dim, self.values.rank)
        found = apply_to_tensors(
            "take_along_axis", [places, self.positions], places.dtype, [self.dim]
        )
        assert found.definition is not None
        found.definition.counts_from_end = self.counts_from_end
        return replace(self, positions=found, is_checked=True)

    def numbered(self) -> Entries:
        """Entries at the same positions, whose values count them from 1."""
        numbers = pointwise("add", counting(self.count, self.dim, self.values.rank), 1)
        return replace(self, values=moved("expand", numbers, (), self.positions.shape))


def joined(parts: Sequence[Entries]) -> Entries:
    """One set of entries for several indexed axes, as if those were merged in this order."""
    if len(parts) == 1:
        return parts[0]
    first, *others = (each.checked() for each in parts)
    size = math.prod(each.size for each in parts)
    if size > MOST_SCATTERED:
        raise ShapeError(f"a scatter's positions reach over {MOST_SCATTERED:,} places")
    positions = first.positions
    for each in others:
        positions = pointwise(
            "add", pointwise("mul", positions, dynamic(each.size)), each.positions
        )
    return replace(first, positions=positions, size=size)


def leading(target: Tensor, values: Tensor, dims: Sequence[int]) -> Tensor:
    """The part of a target that a scatter's values reach, which is mostly the target itself."""
    for n, (size, length) in enumerate(zip(values.shape, target.shape, strict=True)):
        target = target if n in dims or equal(size, length) else sliced(target, n, 0, size)
    return target


def merged(x: Tensor, axes: Sequence[int]) -> Tensor:
    """A tensor with these axes merged into its first."""
    others = [n for n in range(x.rank) if n not in axes]
    shape = [math.prod(x.shape[n] for n in axes), *(x.shape[n] for n in others)]
    return reshaped(moved("permute", x, [*axes, *others]), shape)


def unmerged(x: Tensor, axes: Sequence[int], shape: Sequence[int]) -> Tensor:
    """The tensor of this shape that `merged` would make `x` of."""
    order = [*axes, *(n for n in range(len(shape)) if n not in axes)]
    whole = reshaped(x, [shape[n] for n in order])
    return moved("permute", whole, [order.index(n) for n in range(len(shape))])


def _narrowed(positions: Tensor, values: Tensor, dim: int) -> Tensor:
    """Positions with only the axes that they vary along, and `dim`. Programs often expand them."""
    varying = _varying_axes(positions)
    for n, size in enumerate(positions.shape):
        if n != dim and size != 1 and n not in varying:
            positions = sliced(positions, n, 0, 1)
    if positions.shape[dim] == values.shape[dim]:
        return positions
    shape = [values.shape[n] if n == dim else size for n, size in enumerate(positions.shape)]
    return moved("expand", positions, (), shape)


def _varying_axes(x: Tensor) -> set[int]:
    """The axes along which a tensor may vary, found by following movements back."""
    variables = [Variable(str(n), size) for n, size in enumerate(x.shape)]
    index = [ZERO if each.extent == 1 else Index.of(each) for each in variables]
    while (op := x.definition) and (op.may_view or op.name in ("set", "cast", "stride_order")):
        index, x = list(access(op, 0, index).index), op.tensor_inputs[0]
    moving = x.axes if x.definition else x.layout.moving_axes
    used = (each.variables for each, axis in zip(index, x.axes, strict=True) if axis in moving)
    return {variables.index(variable) for each in used for variable in each}
