"""Which element of its operand an op reads for an element of its result, and whether it does.

This is all that data movement amounts to: no op copies anything. It is not for matmuls.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from compiler.ir.domain import Axes, AxisPairs
from compiler.ir.graph import Operation, Tensor
from compiler.ir.index import ZERO, Index, Predicate
from compiler.ir.movement import LOOKUPS, SOURCES
from compiler.ir.sizes import Opaque
from compiler.ir.solver import Parts, flatten, unflatten


@dataclass(frozen=True)
class Access:
    index: tuple[Index, ...]
    predicates: tuple[Predicate, ...] = ()  # where one fails, the op takes its value from elsewhere


def fed_places(operation: Operation, place: int) -> list[int | None]:
    """For each axis of an operand, the result's axis that alone decides its index, if any does."""
    operand, output, dims = operation.inputs[place], operation.output, operation.dims
    assert isinstance(operand, Tensor)
    assert isinstance(output, Tensor)
    own, rank = range(operand.rank), len(output.loop.roots)
    match operation.name:
        case "permute":
            return [dims.index(axis) for axis in own]
        case "broadcast":
            return [axis for axis in range(rank) if axis not in dims]
        case "squeeze" | "select":
            kept = iter(range(rank))
            return [None if axis in dims else next(kept) for axis in own]
        case name if name == "reshape" or name in SOURCES:
            return [None for _ in own]
        case name if name == "cat" or (name in LOOKUPS and place == 0):
            return [None if axis in dims else axis for axis in own]
        case "slice":
            return [axis if operation.amounts[3 * axis + 2] == 1 else None for axis in own]
    return list(range(rank - operand.rank, rank))


def feeding_axes(operation: Operation, place: int) -> AxisPairs:
    """`fed_places`, from the operand's axes to the result's."""
    operand, output = operation.inputs[place], operation.output
    assert isinstance(operand, Tensor)
    assert isinstance(output, Tensor)
    pairs = zip(operand.axes, fed_places(operation, place), strict=True)
    return {axis: output.loop.roots[fed] for axis, fed in pairs if fed is not None}


def access(
    operation: Operation,
    place: int,
    index: Sequence[Index],
    parts: Parts,
    looked_up: Index = ZERO,
) -> Access:
    """`index` is on the result's root axes. A gather's source is read at `looked_up`."""
    operand, output = operation.inputs[place], operation.output
    assert isinstance(operand, Tensor)
    assert isinstance(output, Tensor)
    axes, numbers = operand.axes, operation.numbers
    read = [ZERO if fed is None else index[fed] for fed in fed_places(operation, place)]
    predicates = []
    match operation.name:
        case "reshape":
            for old, new in reshape_groups(axes, output.axes):
                read[old] = unflatten(flatten(index[new], output.axes[new]), axes[old], parts)
        case "select":
            read[operation.dims[0]] += numbers[0]
        case "slice":
            read = [i * numbers[3 * n + 2] + numbers[3 * n] for n, i in enumerate(index)]
        case "pad" if place == 0:
            for n, axis in enumerate(axes):
                before, after = numbers[2 * n : 2 * n + 2]
                read[n] += -before
                if _may_be_positive(before):
                    predicates.append(Predicate.not_negative(read[n]))
                if _may_be_positive(after):
                    predicates.append(Predicate.below(read[n], axis.known_size))
        case "cat":
            (dim,), tensors = operation.dims, operation.tensor_inputs
            read[dim] = index[dim] + -sum(each.axes[dim].known_size for each in tensors[:place])
            if place > 0:
                predicates.append(Predicate.not_negative(read[dim]))
            if place < len(tensors) - 1:
                predicates.append(Predicate.below(read[dim], axes[dim].known_size))
        case name if name in LOOKUPS and place == 0:
            read[operation.dims[0]] = looked_up
            predicates = [Predicate(looked_up, axes[operation.dims[0]].known_size)]
    return Access(
        tuple(ZERO if axis.is_unit else i for axis, i in zip(axes, read, strict=True)),
        tuple(predicates),
    )


def _may_be_positive(width: int) -> bool:
    return isinstance(width, Opaque) or width > 0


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
