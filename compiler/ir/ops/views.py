"""The movements whose results may be views, as in PyTorch, and `stride_order`, which copies.

| op | dims | amounts |
| --- | --- | --- |
| broadcast, squeeze | the axes added, or removed | |
| contiguous | | |
| permute | the operand's axes in their new order | |
| stride_order | the axes in memory, outermost first | |
| expand, reshape | | the shape |
| slice | | a start, an end and a step for each axis |
| select | the axis | the position |
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from compiler.errors import ShapeError
from compiler.ir.access import Access, Read, reshape_groups
from compiler.ir.domain import Axes, AxisKind, IterDomain
from compiler.ir.graph import Operation, Scalar, as_tensor
from compiler.ir.ops.record import Movement, Viewing, register
from compiler.ir.reference import Values
from compiler.ir.shapes import Request, check_sizes, differ, format_amounts, new_axis
from compiler.ir.sizes import ceil_div, divides, equal, is_size, with_value
from compiler.ir.solver import flatten, unflatten

if TYPE_CHECKING:
    from compiler.ir.terms import Masked, Term

TO_THE_END = 2**63 - 1  # a slice's end that is past any size


def _reshaped(op: Operation, x: Values) -> Values:
    return x.reshape(as_tensor(op.output).shape)


def _unchanged(op: Operation, g: Term, *_: Term) -> Term:
    """The gradient of an op that leaves each element where it is."""
    return g


def _without_dims(op: Operation, place: int) -> list[int | None]:
    """The axis map of an op that removes its `dims`."""
    kept = iter(range(as_tensor(op.output).rank))
    return [None if axis in op.dims else next(kept) for axis in range(op.tensor_inputs[0].rank)]


def _permute_axes(request: Request) -> Axes:
    axes = request.tensors[0].axes
    if len(request.dims) != len(axes):
        raise ShapeError(
            f"{request.name} got {len(request.dims)} axes for a tensor of size {request.shapes}"
        )
    order = request.dims if request.name == "permute" else range(len(axes))
    return tuple(axes[place].copy() for place in order)


register(
    Movement(
        name="permute",
        axes=_permute_axes,
        reference=lambda op, x: x.transpose(op.dims),
        axis_map=lambda op, _: [op.dims.index(axis) for axis in range(len(op.dims))],
        gradient=lambda op, g, *_: g.permute([op.dims.index(axis) for axis in range(g.rank)]),
        viewing=Viewing.ALWAYS,
    )
)
register(
    Movement(name="stride_order", axes=_permute_axes, reference=lambda _, x: x, gradient=_unchanged)
)


def _broadcast_axes(request: Request) -> Axes:
    axes = [axis.copy() for axis in request.tensors[0].axes]
    for place in sorted(request.dims):
        axes.insert(place, IterDomain.new_broadcast())
    return tuple(axes)


register(
    Movement(
        name="broadcast",
        axes=_broadcast_axes,
        reference=_reshaped,
        axis_map=lambda op, _: [
            n for n in range(len(as_tensor(op.output).loop.roots)) if n not in op.dims
        ],
        gradient=lambda op, g, *_: g.squeeze(op.dims),
        viewing=Viewing.ALWAYS,
    )
)
register(
    Movement(
        name="contiguous",
        axes=_broadcast_axes,  # with no dims, this only copies the axes
        reference=lambda _, x: x,
        gradient=_unchanged,
        viewing=Viewing.IF_STRIDES_ALLOW,
    )
)


def _squeeze_axes(request: Request) -> Axes:
    axes = request.tensors[0].axes
    for place in request.dims:
        if axes[place].extent() not in (None, 1):
            raise ShapeError(f"squeeze needs axis {place} of {request.shapes} to have size 1")
    return tuple(axis.copy() for place, axis in enumerate(axes) if place not in request.dims)


register(
    Movement(
        name="squeeze",
        axes=_squeeze_axes,
        reference=_reshaped,
        axis_map=_without_dims,
        gradient=lambda op, g, *_: g.unsqueeze(op.dims),
        viewing=Viewing.ALWAYS,
    )
)


def _expand_axes(request: Request) -> Axes:
    check_sizes(request, -1)
    axes = []
    for place, (axis, size) in enumerate(
        zip(request.tensors[0].axes, request.amounts, strict=True)
    ):
        wanted = new_axis(size)
        if wanted.extent() == -1 or (
            None not in (axis.size, wanted.size) and not differ(axis, wanted)
        ):
            axes.append(axis.copy())
        elif axis.size in (None, 1):
            wanted.is_expanded = axis.size == 1 or axis.kind is AxisKind.SYMBOLIC
            axes.append(wanted)
        elif wanted.size is None:
            axes.append(axis.copy())
        else:
            raise ShapeError(
                f"cannot expand {request.shapes} to {format_amounts(request.amounts)}: axis "
                f"{place} has size {axis.size}, and only a size of 1 stretches"
            )
    return tuple(axes)


register(
    Movement(
        name="expand",
        axes=_expand_axes,
        reference=lambda op, x: np.broadcast_to(x, op.output.shape),
        gradient=_unchanged,
        viewing=Viewing.ALWAYS,
    )
)


def _reshape_axes(request: Request) -> Axes:
    check_sizes(request, -1)
    shape, old = request.amounts, [axis.size for axis in request.tensors[0].axes]
    error = f"cannot reshape {request.shapes} to {format_amounts(shape)}"
    unknown = [place for place, size in enumerate(shape) if new_axis(size).extent() == -1]
    if len(unknown) > 1:
        raise ShapeError(f"{error}: only one size may be -1")
    if None in old or any(isinstance(size, Scalar) for size in shape):
        return tuple(new_axis(None if place in unknown else n) for place, n in enumerate(shape))
    count = math.prod(size for size in old if size is not None)
    given = math.prod(size for size in shape if not isinstance(size, Scalar) and size >= 0)
    if unknown and equal(given, 0):
        raise ShapeError(f"{error}: beside a size of 0, a size of -1 could be any")
    if not (divides(given, count) if unknown else equal(count, given)):
        raise ShapeError(f"{error}: it has {count} elements")
    for place in unknown:
        shape[place] = count // given
    return tuple(map(new_axis, shape))


def _reshape_index(read: Read) -> Access:
    index, old_axes, new_axes = (
        read.mapped,
        read.operand.axes,
        as_tensor(read.operation.output).axes,
    )
    for old, new in reshape_groups(old_axes, new_axes):
        flat = flatten(read.result_index[new], new_axes[new])
        index[old] = unflatten(flat, old_axes[old], read.solution)
    return Access(tuple(index))


register(
    Movement(
        name="reshape",
        axes=_reshape_axes,
        reference=_reshaped,
        axis_map=lambda op, _: [None] * op.tensor_inputs[0].rank,
        index=_reshape_index,
        gradient=lambda op, g, y, x: g.reshape(x.shape),
        viewing=Viewing.IF_STRIDES_ALLOW,
    )
)


def clamped(bound: int, size: int) -> int:
    """A slice's start or end, which may count from the end, as a position from 0 to `size`."""
    if bound == TO_THE_END:
        return size
    return max(bound + size, 0) if bound < 0 else min(bound, size)


def _slice_axes(request: Request) -> Axes:
    axes = []
    for place, axis in enumerate(request.tensors[0].axes):
        start, end, step = request.amounts[3 * place : 3 * place + 3]
        if is_size(step) and step < 1:
            raise ShapeError(f"a slice's step must be 1 or more, not {step}")
        if (start, end, step) == (0, TO_THE_END, 1):
            axes.append(axis.copy())
        elif axis.size is None or not (is_size(start) and is_size(end) and is_size(step)):
            axes.append(new_axis(None))
        else:
            first, last = (clamped(each, axis.size) for each in (start, end))
            start = with_value(start, first)
            to_the_end = last == axis.size
            end = axis.size if to_the_end else with_value(end, last)
            request.amounts[3 * place : 3 * place + 2] = start, TO_THE_END if to_the_end else end
            axes.append(new_axis(ceil_div(end - start, step) if last > first else 0, start))
    return tuple(axes)


def _slice_index(read: Read) -> Access:
    starts, steps = read.operation.numbers[::3], read.operation.numbers[2::3]
    axes = zip(read.result_index, starts, steps, strict=True)
    return Access(tuple(index * step + start for index, start, step in axes))


def _sliced(op: Operation, x: Values) -> Values:
    bounds = list(map(int, op.numbers))
    return x[tuple(slice(*bounds[n : n + 3]) for n in range(0, len(bounds), 3))]


def _slice_gradient(op: Operation, g: Term, y: Term, x: Term) -> Term:
    for dim, size in enumerate(x.shape):
        g = g.widen(dim, op.numbers[3 * dim], size, op.numbers[3 * dim + 2])
    return g


register(
    Movement(
        name="slice",
        axes=_slice_axes,
        reference=_sliced,
        axis_map=lambda op, _: [
            n if step == 1 else None for n, step in enumerate(op.amounts[2::3])
        ],
        index=_slice_index,
        gradient=_slice_gradient,
        viewing=Viewing.ALWAYS,
    )
)


def _select_axes(request: Request) -> Axes:
    axes, (dim,), (index,) = request.tensors[0].axes, request.dims, request.amounts
    size = axes[dim].extent()
    if is_size(index) and size is not None:
        if not -size <= index < size:
            raise ShapeError(f"index {index} is out of range for axis {dim} of {request.shapes}")
        request.amounts[0] = with_value(index, index + size if index < 0 else index)
    return tuple(axis.copy() for place, axis in enumerate(axes) if place != dim)


def _select_index(read: Read) -> Access:
    index, (dim,) = read.mapped, read.operation.dims
    index[dim] += read.operation.numbers[0]
    return Access(tuple(index))


def _select_gradient(op: Operation, g: Term, y: Term, x: Term) -> Masked:
    (dim,) = op.dims
    return g.unsqueeze(op.dims).only_where(x.positions(dim).eq(op.numbers[0]), one_along=dim)


register(
    Movement(
        name="select",
        axes=_select_axes,
        reference=lambda op, x: x.take(int(op.numbers[0]), op.dims[0]),
        axis_map=_without_dims,
        index=_select_index,
        gradient=_select_gradient,
        viewing=Viewing.ALWAYS,
    )
)
