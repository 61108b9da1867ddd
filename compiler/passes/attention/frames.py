"""Follows the batch, the rows and the columns of a matmul's result through reshapes and permutes.

A tensor's frame lists, in row-major order, the factors that number its elements. A reshape leaves
that list as it is, and a permute reorders it. For example, take scores of the shape
(batch * heads, m, n) that are viewed as (batch, m, heads, n). They have a factor of the batch, the
rows, the other factor of the batch, and the columns.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from compiler.ir.building import moved, reshaped
from compiler.ir.graph import Operation, Tensor
from compiler.ir.sizes import example

RESHAPING = ("reshape", "broadcast", "squeeze", "contiguous", "stride_order", "set")


class MismatchError(Exception):
    """A graph is not attention in a form that a kernel can take. Any argument says why."""


class Role(enum.IntEnum):
    BATCH = 0
    ROW = 1
    COLUMN = 2


@dataclass(frozen=True)
class Factor:
    """A digit of the index along one role, which it moves by `step`."""

    role: Role
    size: int
    step: int = 1


Frame: TypeAlias = tuple[Factor, ...]
Shape: TypeAlias = Sequence[int]


def frame_of(sizes: Shape, roles: Sequence[Role] = tuple(Role)) -> Frame:
    """The frame of a tensor with one axis for each role."""
    return tuple(Factor(role, n) for role, n in zip(roles, sizes, strict=True) if n != 1)


def by_axis(frame: Frame, shape: Shape) -> list[Frame]:
    """The factors of each axis of a shape."""
    left, axes = [*frame], list[Frame]()
    for size in reversed(shape):
        own = list[Factor]()
        while size != 1:
            last = left.pop()
            if size != last.size and last.size % size == 0:
                left.append(Factor(last.role, last.size // size, last.step * size))
                last = replace(last, size=size)
            elif size % last.size != 0:
                raise MismatchError
            own.insert(0, last)
            size //= last.size
        axes.insert(0, tuple(own))
    return axes


def joined(axes: Sequence[Frame]) -> Frame:
    """The frame of these axes, with as few factors as it can have."""
    frame = list[Factor]()
    for factor in (each for axis in axes for each in axis):
        if frame and (frame[-1].role, frame[-1].step) == (factor.role, factor.step * factor.size):
            factor = replace(factor, size=frame.pop().size * factor.size)
        frame.append(factor)
    return tuple(frame)


def keeps_elements(op: Operation) -> bool:
    """Whether an op only renumbers its operand's elements, so that a frame goes through it."""
    if op.name == "expand":
        return op.tensor_inputs[0].size == op.outputs[0].size  # type: ignore[union-attr]
    return op.name in (*RESHAPING, "permute")


def after(op: Operation, frame: Frame) -> Frame:
    """The frame of the result of an op that `keeps_elements`."""
    if op.name != "permute":
        return frame
    axes = by_axis(frame, op.tensor_inputs[0].shape)
    return joined([axes[dim] for dim in op.dims])


def unexpanded(tensor: Tensor) -> Tensor:
    """The tensor before any `expand`, which broadcasts as well."""
    while (op := tensor.definition) and op.name == "expand":
        tensor = op.tensor_inputs[0]
    return tensor


def aligned(axes: Sequence[Frame], shape: Shape) -> list[Frame]:
    """Of a result's axes, those that an operand of this shape has, and () for the others."""
    sizes = [1] * (len(axes) - len(shape)) + [*shape]
    return [() if size == 1 else axis for axis, size in zip(axes, sizes, strict=True)]


def to_normal(tensor: Tensor, axes: Sequence[Frame]) -> Tensor:
    """An operand of a result with these axes, as (batch, rows, columns). Any may be of size 1."""
    tensor = unexpanded(tensor)
    own = {factor for axis in aligned(axes, tensor.shape) for factor in axis}
    factors = [factor for axis in axes for factor in axis]
    ordered, roles = _in_order(factors), {factor.role for factor in own}
    tensor = _shaped(tensor, [each.size if each in own else 1 for each in factors])
    tensor = _permuted(tensor, [*map(factors.index, ordered)])
    if (sizes := [each.size if each.role in roles else 1 for each in ordered]) != [*tensor.shape]:
        tensor = moved("expand", tensor, (), sizes)
    return _shaped(tensor, [_size(ordered, role) if role in roles else 1 for role in Role])


def from_normal(tensor: Tensor, frame: Frame, shape: Shape) -> Tensor:
    """A tensor with the axes (batch, rows, columns), in another frame and shape."""
    if (ordered := _in_order(frame)) != [*frame]:
        tensor = _shaped(tensor, [each.size for each in ordered])
        tensor = _permuted(tensor, [*map(ordered.index, frame)])
    return _shaped(tensor, shape)


def summed_over(
    tensor: Tensor, axes: Sequence[Frame], summed: Collection[Factor]
) -> tuple[Tensor, list[Frame]]:
    """The sum of a normal tensor over some factors of its batch, and what is left of its axes."""
    batch = [each for each in _in_order([f for axis in axes for f in axis]) if not each.role]
    kept = [each for each in batch if each not in summed]
    order = [*map(batch.index, kept), *(n for n, each in enumerate(batch) if each in summed)]
    count, matrix = _size(kept, Role.BATCH), tensor.shape[1:]
    grouped = _shaped(tensor, [*(each.size for each in batch), *matrix])
    grouped = _permuted(grouped, [*order, len(batch), len(batch) + 1])
    total = moved("sum", _shaped(grouped, [count, tensor.shape[0] // count, *matrix]), [1])
    renumbered = {f: replace(f, step=_size(kept[n + 1 :], f.role)) for n, f in enumerate(kept)}
    return total, [tuple(renumbered.get(f, f) for f in axis if f not in summed) for axis in axes]


def _in_order(factors: Sequence[Factor]) -> list[Factor]:
    return sorted(factors, key=lambda each: (each.role, -example(each.step)))


def _size(factors: Sequence[Factor], role: Role) -> int:
    return math.prod(each.size for each in factors if each.role is role)


def _shaped(tensor: Tensor, shape: Shape) -> Tensor:
    return tensor if tensor.shape == tuple(shape) else reshaped(tensor, shape)


def _permuted(tensor: Tensor, order: Sequence[int]) -> Tensor:
    return tensor if [*order] == sorted(order) else moved("permute", tensor, order)
