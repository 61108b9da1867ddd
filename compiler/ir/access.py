"""Maps an element of an op's result to the element that it reads of each operand.

Data movement is only this index arithmetic, so no op copies anything inside a kernel. Matmuls and
extern ops work on whole tensors, and have no such mapping.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from compiler.ir.domain import Axes, AxisPairs
from compiler.ir.graph import Operation, Tensor, as_tensor
from compiler.ir.index import ZERO, Index, Predicate
from compiler.ir.solver import UNSOLVED, Solution


@dataclass(frozen=True)
class Access:
    """The index at which an operand is read, and the predicates under which it is read."""

    index: tuple[Index, ...]
    predicates: tuple[Predicate, ...] = ()  # where one fails, the op takes its value from elsewhere


@dataclass(frozen=True)
class Read:
    """The argument of an op's `index` rule: an element of the result, and an operand to read."""

    operation: Operation
    place: int  # the operand's position among the op's inputs
    result_index: Sequence[Index]  # on the result's root axes
    solution: Solution  # of the iteration that reads it
    looked_up: Index  # for a gather's source: the position that its other operand holds

    @property
    def operand(self) -> Tensor:
        return as_tensor(self.operation.inputs[self.place])

    @property
    def mapped(self) -> list[Index]:
        """The operand's index as far as the axis map decides it, and 0 on its other axes."""
        return _mapped(self.operation, self.place, self.result_index)


def fed_places(operation: Operation, place: int) -> list[int | None]:
    """For each axis of an operand, the result's axis that alone decides its index, if any does."""
    return (operation.kind.axis_map or aligned_from_the_right)(operation, place)


def aligned_from_the_right(operation: Operation, place: int) -> list[int | None]:
    """The axis map of broadcasting: an operand's last axes feed the result's last ones."""
    rank = len(as_tensor(operation.output).loop.roots)
    return list(range(rank - as_tensor(operation.inputs[place]).rank, rank))


def all_but_dims(operation: Operation, place: int) -> list[int | None]:
    """The axis map in which each axis feeds the result's same axis, except for those in `dims`."""
    rank = as_tensor(operation.inputs[place]).rank
    return [None if axis in operation.dims else axis for axis in range(rank)]


def feeding_axes(operation: Operation, place: int) -> AxisPairs:
    """Maps each axis of an operand to the result's axis that `fed_places` gives for it, if any."""
    operand, output = operation.inputs[place], operation.output
    assert isinstance(operand, Tensor)
    assert isinstance(output, Tensor)
    pairs = zip(operand.axes, fed_places(operation, place), strict=True)
    return {axis: output.loop.roots[fed] for axis, fed in pairs if fed is not None}


def access(
    operation: Operation,
    place: int,
    index: Sequence[Index],
    solution: Solution = UNSOLVED,
    looked_up: Index = ZERO,
) -> Access:
    """The element of one operand that the result reads at `index`, which is on its root axes."""
    axes = as_tensor(operation.inputs[place]).axes
    if rule := operation.kind.index:
        found = rule(Read(operation, place, index, solution, looked_up))
        own, predicates = found.index, found.predicates
    else:
        own, predicates = tuple(_mapped(operation, place, index)), ()
    pairs = zip(axes, own, strict=True)
    return Access(tuple([ZERO if axis.is_unit else each for axis, each in pairs]), predicates)


def _mapped(operation: Operation, place: int, index: Sequence[Index]) -> list[Index]:
    return [ZERO if axis is None else index[axis] for axis in fed_places(operation, place)]


def reshape_groups(old: Axes, new: Axes) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes that hold the same elements before a reshape and after it."""
    first_old = first_new = 0
    for end_old in range(1, len(old)):
        count = math.prod(axis.known_size for axis in old[first_old:end_old])
        for end_new in range(first_new, len(new)):
            if count == math.prod(axis.known_size for axis in new[first_new:end_new]):
                yield slice(first_old, end_old), slice(first_new, end_new)
                first_old, first_new = end_old, end_new
                break
    yield slice(first_old, None), slice(first_new, None)
